"""The commands that lead from data to a trained run, and those that check the promise."""

import shlex
import sys
from pathlib import Path
from typing import Any

import click

from parallel_trainer import operations
from parallel_trainer.commands import options
from parallel_trainer.commands.invoke import Answer, answering, call, new_display
from parallel_trainer.config.loading import check_config, read_config
from parallel_trainer.interface.audit import difference_blocks, replay_blocks, verification_blocks
from parallel_trainer.interface.events import Message, Notice
from parallel_trainer.interface.requests import (
    FoldLabel,
    ModelRequest,
    TrialChoice,
    checked_counts,
    checked_fingerprint,
    number_list,
    replay_arguments,
    train_request,
)
from parallel_trainer.interface.results import unexpected
from parallel_trainer.interface.tables import blocks_text, run_text
from parallel_trainer.support.errors import InputError


@click.command()
@click.argument("path", type=options.PATH)
@options.overrides
@answering
def inspect(path: Path, overrides: dict[str, Any]) -> Answer:
    """What is in this data file, folder of images or run folder?"""
    from parallel_trainer.quickstart.inspect import inspect_path, inspection_blocks

    inspection = inspect_path(path, overrides)
    return Answer(inspection.to_dict(), blocks_text(inspection_blocks(inspection)))


@click.command()
@click.argument("data", type=options.PATH)
@click.option("--target", "targets", multiple=True, metavar="NAME", help="The column or array to predict. Repeatable.")
@click.option("--output", type=options.PATH, metavar="FILE", help="The config to write. Default: the data's name.yaml.")
@options.overrides
@answering
def init(data: Path, targets: tuple[str, ...], output: Path | None, overrides: dict[str, Any]) -> Answer:
    """Write a working config for this data."""
    from parallel_trainer.quickstart.init import write_first_config

    display = new_display()
    said: dict[str, list[str]] = {"notes": [], "warnings": []}

    def emit(message: Message) -> None:
        display(message)
        if isinstance(message, Notice):
            said["warnings" if message.warning else "notes"].append(message.text)

    config = write_first_config(data, targets, output, overrides, emit)
    command = shlex.join(["parallel-trainer", "sweep", str(config)])
    return Answer({"config": str(config), **said}, f"Wrote {config}. Cross-validate it with: {command}")


_SHORT_FORMS = {
    "epochs": "train.epochs",
    "batch_size": "train.batch_size",
    "seed": "seed",
    "patience": "early_stopping.patience",
    "strategy": "strategy",
}


_training_options = options.together(
    options.config,
    options.threads,
    options.gpus,
    options.trials,
    options.overrides,
    *(
        click.option(f"--{name.replace('_', '-')}", type=int, metavar="N", help=f"Short for --set {key}=N.")
        for name, key in _SHORT_FORMS.items()
    ),
    click.option("--out", type=options.PATH, metavar="DIR", help="The run folder. Default: runs/NAME-HASH."),
    click.option("--fresh", is_flag=True, help="Train again, into a new numbered folder. Deletes nothing."),
    click.option(
        "--reuse", type=options.PATH, multiple=True, metavar="DIR", help="Take folds from this run, or these runs."
    ),
    click.option("--debug", is_flag=True, help="One process, no checkpoints, and exceptions left to a debugger."),
    click.option("--accept-platform", is_flag=True, help="Continue a run that began on another platform."),
    options.expect,
)


@click.command()
@options.fold(1, "The fold, from 1 (the default), or `all` for every row outside the test set.")
@_training_options
@answering
def train(fold: FoldLabel, **arguments: Any) -> Answer:
    """Train one fold.

    Without CONFIG, the built-in digits experiment runs. The same command again continues the run.
    """
    return _run(folds=[fold], sweep=False, **arguments)


@click.command()
@click.option("--folds", type=number_list, metavar="1-3,5", help="The folds to train. Default: all.")
@click.option("--scheduler", metavar="ADDRESS", help="Train the folds on the Dask cluster of this scheduler.")
@_training_options
@answering
def sweep(**arguments: Any) -> Answer:
    """Train every fold of every trial.

    Without CONFIG, the built-in digits experiment runs. The same command again continues the run.
    """
    return _run(sweep=True, **arguments)


def _run(config: Path | None, overrides: dict[str, Any], expect: str | None, **arguments: Any) -> Answer:
    for name, key in _SHORT_FORMS.items():
        value = arguments.pop(name)
        if value is not None and overrides.setdefault(key, value) != value:
            raise InputError(f"--{name.replace('_', '-')} and --set {key} disagree. Give one of them.")
    expected = checked_fingerprint(expect)
    request = train_request(check_config(read_config(config), overrides), **arguments)
    result = call(operations.train, request)
    if complaint := unexpected(result.fingerprint, expected):
        print(complaint, file=sys.stderr)
    checked = {"expected": expected, "as_expected": not complaint} if expected else {}
    return Answer(result.to_dict() | checked, run_text(result), result.ok and not complaint)


@click.command()
@options.config
@options.fold(1, "The fold, from 1 (the default), or `all`.")
@click.option("--threads", "--workers", type=number_list, metavar="1,2,8", help="The worker counts. Default: 1,2,3.")
@click.option("--full", is_flag=True, help="Train the whole fold each time, and not its first 100 steps.")
@options.gpus
@options.trial
@options.overrides
@answering
def verify(
    config: Path | None,
    fold: FoldLabel,
    threads: list[int] | None,
    full: bool,
    overrides: dict[str, Any],
    **choice: Any,
) -> Answer:
    """Is this experiment reproducible, and if not, why not?

    Trains one fold on each number of workers, once again, once with a worker killed, and once stopped and resumed,
    all in a temporary folder. The exit status is 0 only if all give the same bits.
    """
    counts, checked = checked_counts(threads), check_config(read_config(config), overrides)
    request = train_request(checked, sweep=False, folds=[fold], threads=None, **choice)
    result = call(operations.verify, request, counts, full)
    return Answer(result.to_dict(), blocks_text(verification_blocks(result)), result.ok)


@click.command()
@click.argument("run_a", type=options.PATH)
@click.argument("run_b", type=options.PATH)
@options.fold(None, "One fold. Default: every fold that both runs have begun.")
@options.trial
@answering
def diff(run_a: Path, run_b: Path, fold: FoldLabel | None, trial: TrialChoice) -> Answer:
    """Where did two runs part?

    Compares their config, data, code, platform, histories and tensors. The exit status is 1 if anything differs.
    """
    result = call(operations.diff, run_a, run_b, fold, trial)
    return Answer(result.to_dict(), blocks_text(difference_blocks(result)), result.ok)


@click.command()
@options.run
@options.fold(None, "One fold. Default: every finished fold.")
@click.option("--data", type=options.PATH, metavar="PATH", help="Where the data lies now, if it has moved.")
@options.trial
@options.threads
@options.gpus
@options.overrides
@options.expect
@answering
def replay(data: Path | None, threads: int | None, gpus: str | None, expect: str | None, **choice: Any) -> Answer:
    """Train again from a run's record, and compare every epoch.

    This runs the code that the folder holds, so replay only folders that you trust. The folder is not changed.
    """
    choice["overrides"] |= {"data.path": str(data.absolute())} if data else {}
    arguments = replay_arguments(ModelRequest(**choice), threads, gpus, expect)
    result = call(operations.replay, *arguments)
    return Answer(result.to_dict(), blocks_text(replay_blocks(result)), result.ok)
