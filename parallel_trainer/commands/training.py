"""`train` and `sweep`."""

import sys
from pathlib import Path
from typing import Any

import click

from parallel_trainer import operations
from parallel_trainer.commands import options
from parallel_trainer.commands.invoke import call
from parallel_trainer.commands.output import Answer, answering
from parallel_trainer.config.loading import check_config, read_config
from parallel_trainer.interface.requests import FoldLabel, checked_fingerprint, number_list, train_request
from parallel_trainer.support.errors import InputError

_SHORT_FORMS = {
    "epochs": "train.epochs",
    "batch_size": "train.batch_size",
    "seed": "seed",
    "patience": "early_stopping.patience",
    "strategy": "strategy",
}


def _training_options(command: options.Command) -> options.Command:
    shared = [
        options.config,
        options.threads,
        options.gpus,
        options.trial,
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
    ]
    for option in reversed(shared):
        command = option(command)
    return command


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
        if (value := arguments.pop(name)) is not None and overrides.setdefault(key, value) != value:
            raise InputError(f"--{name.replace('_', '-')} and --set {key} disagree. Give one of them.")
    expected = checked_fingerprint(expect)
    request = train_request(check_config(read_config(config), overrides), **arguments)
    result = call(operations.train, request, portable=request.portable)

    from parallel_trainer.interface.results import unexpected
    from parallel_trainer.terminal.results import run_text

    if complaint := unexpected(result.fingerprint, expected):
        print(complaint, file=sys.stderr)
    checked = {"expected": expected, "as_expected": not complaint} if expected else {}
    return Answer(result.to_dict() | checked, run_text(result), result.ok and not complaint)
