"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from parallel_trainer.config.loading import parse_overrides
from parallel_trainer.errors import InputError
from parallel_trainer.experiment.requests import FoldLabel

Command = TypeVar("Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)

_MOST_LISTED = 1_000_000


def number_or(word: str) -> Callable[[str], Any]:
    """Return an option type for a whole number or one word."""

    def convert(text: str) -> Any:
        try:
            return word if text == word else int(text)
        except ValueError:
            raise ValueError(f'"{text}" is neither a whole number nor "{word}".') from None

    return convert


def number_list(text: str) -> list[int]:
    """Parse "1-3,5"."""
    numbers: list[int] = []
    for piece in text.split(","):
        first, dash, last = (part.strip() for part in piece.partition("-"))
        last = last if dash else first
        if not (first.isdecimal() and last.isdecimal() and 0 <= int(last) - int(first) < _MOST_LISTED):
            raise ValueError(f'"{text}" is not a list of numbers and rising ranges, such as 1-3,5.')
        numbers += range(int(first), int(last) + 1)
    return numbers


def fold(default: FoldLabel | None, text: str) -> Callable[[Command], Command]:
    return click.option("--fold", type=number_or("all"), default=default, metavar="K", help=text)


def _overrides(context: click.Context, parameter: click.Parameter, words: tuple[str, ...]) -> dict[str, Any]:
    try:
        return parse_overrides(words)
    except InputError as error:
        raise click.UsageError(str(error)) from None


config = click.argument("config", type=PATH, required=False)
run = click.argument("run", type=PATH)
trial = click.option("--trial", type=int, metavar="N", help="Pick one of several trials.")
threads = click.option(
    "--threads", "--workers", type=int, metavar="N", help="Worker processes. Default: the CPUs this process may use."
)
overrides = click.option(
    "--set", "overrides", multiple=True, callback=_overrides, metavar="KEY=VALUE", help="Set a config key. Repeatable."
)
