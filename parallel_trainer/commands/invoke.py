"""How every command runs and ends: its result on stdout, or one message on stderr, and an exit status.

Torch and NumPy may begin to load only in `call`, once the input is checked.
"""

import functools
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

import click

from parallel_trainer.processes.signals import STOP_SIGNALS, exit_immediately
from parallel_trainer.support.environment import launched_ranks
from parallel_trainer.support.errors import Stopped, TrainerError, picklable_error
from parallel_trainer.support.text import plain_text

if TYPE_CHECKING:
    from parallel_trainer.terminal import Display

Result = TypeVar("Result")


class Answer(NamedTuple):
    data: dict[str, Any]
    text: str
    ok: bool = True


class Program(click.Group):
    """Lists its commands in the order of use, and answers `--json` even to a mistake in the arguments."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def main(self, args: Sequence[str] | None = None, **options: Any) -> NoReturn:  # type: ignore[override]
        args = sys.argv[1:] if args is None else args
        try:
            sys.exit(super().main(args, standalone_mode=False, **options))
        except click.ClickException as error:
            error.show()
            if "--json" in args:
                print(json.dumps({"error": error.format_message(), "exit_status": error.exit_code}))
            sys.exit(error.exit_code)
        except click.Abort:
            sys.exit(128 + signal.SIGINT)


def answering(command: Callable[..., Answer]) -> Callable[..., int]:
    """Give a command `--json`, and turn its answer or its error into output and an exit status."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout, and nothing else there.")
    @functools.wraps(command)
    def run(*, as_json: bool, **arguments: Any) -> int:
        debug = arguments.get("debug", False)
        if debug:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        else:
            for number in STOP_SIGNALS:
                signal.signal(number, exit_immediately)
        # Whatever the user's code prints, from Python or from C, goes to stderr.
        sys.stdout.flush()
        rank = launched_ranks()[0]  # of torchrun's ranks, the first answers, and one on each machine shows an error
        descriptor = os.open(os.devnull, os.O_WRONLY) if rank else os.dup(1)
        with os.fdopen(descriptor, "w", errors="backslashreplace") as stdout:
            if not debug or as_json:
                os.dup2(2, 1)
                sys.stdout = sys.stderr
            try:
                answer = command(**arguments)
            except Exception as raised:
                if debug and not isinstance(raised, TrainerError):
                    raise
                error = picklable_error(raised)
                if not rank or os.environ.get("LOCAL_RANK", "0") == "0":
                    print(plain_text(f"{error}" if isinstance(error, Stopped) else f"Error: {error}"), file=sys.stderr)
                if as_json:
                    print(json.dumps({"error": str(error), "exit_status": error.exit_status}), file=stdout)
                return error.exit_status
            print(json.dumps(answer.data) if as_json else plain_text(answer.text), file=stdout)
        return 0 if answer.ok else 1

    return run


def call(operation: Callable[[], Callable[..., Result]], *arguments: Any) -> Result:
    """Run one of `operations`, and show its progress."""
    from parallel_trainer.processes.fresh_interpreter import load

    with new_display() as display:
        return load(operation)(*arguments, display)


def new_display() -> "Display":
    """Its imports would add a fifth to the time of `--help`."""
    from parallel_trainer.terminal import Display

    return Display()
