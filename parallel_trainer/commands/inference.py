"""`test`, `predict` and `export`: the commands that use a run's saved models."""

import time
from pathlib import Path
from typing import Any, get_args

import click

from parallel_trainer import operations
from parallel_trainer.commands import options
from parallel_trainer.commands.invoke import call
from parallel_trainer.commands.output import Answer, answering
from parallel_trainer.interface.requests import ExportFormat, ModelRequest, checked_gpus, checked_threads
from parallel_trainer.support.text import counted, listing

_fold = options.fold(None, "One fold's model, or `all` for the final model. Default: every finished fold.")


@click.command()
@options.run
@_fold
@click.option("--epoch", type=options.number_or("best"), metavar="E", help="A snapshot's epoch, or `best`.")
@click.option("--data", type=options.PATH, metavar="DATA", help="Score other rows, given as for predict.")
@options.trial
@options.threads
@options.gpus
@options.overrides
@answering
def test(epoch: Any, data: Path | None, threads: int | None, gpus: str | None, **choice: Any) -> Answer:
    """Score saved models, without training.

    For other metrics, add --set 'metrics=[f1, roc_auc]'.
    """
    request = ModelRequest(threads=checked_threads(threads), gpus=checked_gpus(gpus), **choice)

    from parallel_trainer.terminal.results import run_text

    started = time.perf_counter()
    result = call(operations.test, request, epoch, data)
    return Answer(result.to_dict(), f"{run_text(result)}\nTime:        {time.perf_counter() - started:.1f} s")


@click.command()
@options.run
@click.argument("data", type=options.PATH)
@click.option("--output", type=options.PATH, required=True, metavar="FILE", help="A .csv or .h5 file to write.")
@options.threshold
@_fold
@options.trial
@options.threads
@options.gpus
@options.overrides
@answering
def predict(
    data: Path, output: Path, threshold: str | None, threads: int | None, gpus: str | None, **choice: Any
) -> Answer:
    """Predict new rows with one fold's model, or the mean of all.

    DATA is a file or folder like the run's own. For a run with data.dataset, it is a Dataset named as
    file.py:callable, or a path that the run's own factory is given in place of its old one.
    """
    request = ModelRequest(threads=checked_threads(threads), gpus=checked_gpus(gpus), **choice)

    result = call(operations.predict, request, data, output, threshold)
    models = f"the mean of folds {listing(result.folds)}" if len(result.folds) > 1 else f"fold {result.folds[0]}"
    return Answer(result.to_dict(), f"Wrote {counted(result.rows, 'row')} to {output}, from {models}.")


@click.command()
@options.run
@click.option("--output", type=options.PATH, required=True, metavar="DIR", help="A new folder to write.")
@click.option(
    "--format",
    "format_",
    type=click.Choice(get_args(ExportFormat)),
    default="torch",
    help="PyTorch weights (the default), an ONNX graph, or a folder for from_pretrained.",
)
@options.threshold
@_fold
@options.trial
@answering
def export(output: Path, format_: ExportFormat, threshold: str | None, **choice: Any) -> Answer:
    """Write weights and preprocessing, for use without this package."""

    call(operations.export, ModelRequest(**choice), output, format_, threshold)
    return Answer(
        {"run": str(choice["run"]), "output": str(output)}, f"Wrote {output}. Its load.py shows how to use it."
    )
