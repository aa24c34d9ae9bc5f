"""Options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from parallel_trainer.config.loading import parse_overrides
from parallel_trainer.interface.requests import FoldLabel
from parallel_trainer.support.errors import InputError

Command = TypeVar("Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)


def number_or(*words: str) -> Callable[[str], Any]:
    """Return an option type for a whole number or one of these words."""

    def convert(text: str) -> Any:
        try:
            return text if text in words else int(text)
        except ValueError:
            others = " nor ".join(f'"{word}"' for word in words)
            raise click.BadParameter(f'"{text}" is neither a whole number nor {others}.') from None

    return convert


def fold(default: FoldLabel | None, text: str) -> Callable[[Command], Command]:
    return click.option("--fold", type=number_or("all"), default=default, metavar="K", help=text)


def together(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return one decorator for several options, which `--help` lists in this order."""
    return lambda command: functools.reduce(lambda own, decorator: decorator(own), reversed(decorators), command)


def _overrides(context: click.Context, parameter: click.Parameter, words: tuple[str, ...]) -> dict[str, Any]:
    try:
        return parse_overrides(words)
    except InputError as error:
        raise click.UsageError(str(error)) from None


TRIAL = number_or("best", "ensemble")

config = click.argument("config", type=PATH, required=False)
run = click.argument("run", type=PATH)
trial = click.option("--trial", type=TRIAL, metavar="N", help="One of several trials: its number, or `best`.")
trials = click.option(
    "--trial", type=TRIAL, metavar="N", help="A trial's number; `best`, with all its seeds; or a search's `ensemble`."
)
threads = click.option(
    "--threads", "--workers", type=int, metavar="N", help="Worker processes. Default: the CPUs this process may use."
)
adjusting = together(
    click.option(
        "--threshold",
        metavar="GOAL",
        help="For two classes: sensitivity=0.9, specificity=…, precision=…, f1, or a number.",
    ),
    click.option("--calibrate", is_flag=True, help="Correct the probabilities by the held-out rows."),
    click.option(
        "--coverage",
        type=float,
        metavar="SHARE",
        help="Give intervals, or sets of classes, that hold the truth so often.",
    ),
)
gpus = click.option("--gpus", metavar="0,1", help="GPUs to compute on: 0,1 or 0-3 or all. By default a worker on each.")
expect = click.option(
    "--expect", metavar="FINGERPRINT", help="Exit with status 1 unless the fingerprint is this one, or begins so."
)
overrides = click.option(
    "--set", "overrides", multiple=True, callback=_overrides, metavar="KEY=VALUE", help="Set a config key. Repeatable."
)
