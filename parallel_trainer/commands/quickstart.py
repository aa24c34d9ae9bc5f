"""`inspect` and `init`: the commands that come before any config."""

import shlex
from pathlib import Path
from typing import Any

import click

from parallel_trainer.commands import options
from parallel_trainer.commands.output import Answer, answering


@click.command()
@click.argument("path", type=options.PATH)
@options.overrides
@answering
def inspect(path: Path, overrides: dict[str, Any]) -> Answer:
    """What is in this data file, folder of images or run folder?"""
    from parallel_trainer.quickstart.inspect import inspect_path, inspection_blocks
    from parallel_trainer.terminal.results import blocks_text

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
    from parallel_trainer.interface.events import Message, Notice
    from parallel_trainer.quickstart.init import write_first_config
    from parallel_trainer.terminal.progress import Display

    display = Display()
    said: dict[str, list[str]] = {"notes": [], "warnings": []}

    def emit(message: Message) -> None:
        display(message)
        if isinstance(message, Notice):
            said["warnings" if message.warning else "notes"].append(message.text)

    config = write_first_config(data, targets, output, overrides, emit)
    command = shlex.join(["parallel-trainer", "sweep", str(config)])
    return Answer({"config": str(config), **said}, f"Wrote {config}. Cross-validate it with: {command}")
