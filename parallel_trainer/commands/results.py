"""The commands that use a run folder: its saved models, its results, and the space that it takes."""

import time
from pathlib import Path
from typing import Any, Literal, get_args

import click

from parallel_trainer import operations
from parallel_trainer.commands import options
from parallel_trainer.commands.invoke import Answer, answering, call, new_display
from parallel_trainer.interface.assessment import assessment_blocks
from parallel_trainer.interface.housekeeping import format_bytes, run_list_blocks
from parallel_trainer.interface.requests import (
    Adjusting,
    AssessRequest,
    ExportFormat,
    ModelRequest,
    TrialChoice,
    checked_gpus,
    checked_threads,
    named_baselines,
)
from parallel_trainer.interface.results import as_json
from parallel_trainer.interface.tables import blocks_text, comparison_blocks, run_text
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, listing

_fold = options.fold(None, "One fold's model, or `all` for the final model. Default: every finished fold.")
_accept_platform = click.option(
    "--accept-platform", is_flag=True, help="Go on though a package or a file that the model's code needs has changed."
)


def _adjusting(choices: dict[str, Any]) -> Adjusting:
    """Take its options out of a command's."""
    return Adjusting(choices.pop("threshold"), choices.pop("calibrate"), choices.pop("coverage"))


@click.command()
@options.run
@_fold
@click.option("--epoch", type=options.number_or("best"), metavar="E", help="A snapshot's epoch, or `best`.")
@click.option("--data", type=options.PATH, metavar="DATA", help="Score other rows, given as for predict.")
@options.trials
@options.threads
@options.gpus
@_accept_platform
@options.overrides
@answering
def test(
    epoch: int | Literal["best"] | None, data: Path | None, threads: int | None, gpus: str | None, **choice: Any
) -> Answer:
    """Score saved models, without training.

    For other metrics, add --set 'metrics=[f1, roc_auc]'.
    """
    request = ModelRequest(threads=checked_threads(threads), gpus=checked_gpus(gpus), **choice)

    started = time.perf_counter()
    result = call(operations.test, request, epoch, data)
    return Answer(result.to_dict(), f"{run_text(result)}\nTime:        {time.perf_counter() - started:.1f} s")


@click.command()
@options.run
@click.argument("data", type=options.PATH)
@click.option("--output", type=options.PATH, required=True, metavar="FILE", help="A .csv or .h5 file to write.")
@options.adjusting
@_fold
@options.trials
@options.threads
@options.gpus
@_accept_platform
@options.overrides
@answering
def predict(data: Path, output: Path, threads: int | None, gpus: str | None, **choice: Any) -> Answer:
    """Predict new rows with one fold's model, or the mean of all.

    DATA is a file or folder like the run's own. For a run with data.dataset, it is a Dataset named as
    file.py:callable, or a path that the run's own factory is given in place of its old one.
    """
    adjusting = _adjusting(choice)
    request = ModelRequest(threads=checked_threads(threads), gpus=checked_gpus(gpus), **choice)

    result = call(operations.predict, request, data, output, adjusting)
    models = f"the mean of folds {listing(result.folds)}" if len(result.folds) > 1 else f"fold {result.folds[0]}"
    models += f", of trials {listing(result.trials)}" if len(result.trials) > 1 else ""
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
@options.adjusting
@_fold
@options.trials
@_accept_platform
@options.overrides
@answering
def export(output: Path, format_: ExportFormat, **choice: Any) -> Answer:
    """Write weights and preprocessing, for use without this package."""
    adjusting = _adjusting(choice)
    call(operations.export, ModelRequest(**choice), output, format_, adjusting)
    return Answer(
        {"run": str(choice["run"]), "output": str(output)}, f"Wrote {output}. Its README.md shows how to use it."
    )


@click.command()
@click.argument("run_a", type=options.PATH)
@click.argument("run_b", type=options.PATH, required=False)
@click.option(
    "--trial",
    "trials",
    type=options.TRIAL,
    multiple=True,
    metavar="N",
    help="A number, `best` or `ensemble`; once for both sides, or once for each.",
)
@click.option("--metric", metavar="NAME", help="The metric to compare. Default: the one that ranks A's trials.")
@answering
def compare(run_a: Path, run_b: Path | None, trials: tuple[TrialChoice, ...], metric: str | None) -> Answer:
    """Is the difference between two runs more than noise?

    To compare two trials of one run, give the run once and --trial twice. In place of a run, give a CSV of another
    tool's predictions on the folds of RUN/folds.csv.
    """
    if len(trials) > 2 or (run_b is None and len(trials) < 2):
        raise InputError("Give two runs, or one run and two trials: compare RUN --trial 1 --trial 2.")

    from parallel_trainer.analysis.compare import compare_runs

    trial_a, trial_b = (trials[0], trials[-1]) if trials else (None, None)
    comparison = compare_runs(run_a, run_b or run_a, trial_a, trial_b, metric)
    return Answer(as_json(comparison), blocks_text(comparison_blocks(comparison)))


_assessing = options.together(
    click.option(
        "--trial", type=options.TRIAL, metavar="N", help="One trial, or `ensemble`. Default: a search's own result."
    ),
    click.option("--metric", metavar="NAME", help="The metric to lead with. Default: the one that ranks trials."),
    click.option(
        "--baselines",
        metavar="NAMES",
        help="constant, linear, boosting, file.py:estimator or a CSV, with commas; or none. Default: the quick ones.",
    ),
    options.adjusting,
    click.option("--by", multiple=True, metavar="COLUMN", help="Give metrics for its subgroups. Repeatable."),
    click.option("--per-group", is_flag=True, help="Also pool each group's rows into one prediction, and score those."),
    click.option(
        "--permutations",
        type=int,
        default=0,
        metavar="N",
        help="Test against chance: train N times on shuffled targets.",
    ),
    click.option("--importance/--no-importance", default=None, help="Permutation importance. Default: if it is quick."),
    click.option(
        "--run-code", is_flag=True, help="Run the folder's metrics and model, though it was not trained here."
    ),
    options.overrides,
)


def _request(
    run: Path, trial: TrialChoice, overrides: dict[str, Any], baselines: str | None, run_code: bool, **choices: Any
) -> AssessRequest:
    choices["by"] = tuple(choices["by"])
    return AssessRequest(
        ModelRequest(run, trial=trial, overrides=overrides, runs_foreign_code=run_code),
        baselines=named_baselines(baselines),
        adjusting=_adjusting(choices),
        **choices,
    )


@click.command()
@options.run
@_assessing
@click.option("--output", type=options.PATH, metavar="DIR", help="Write charts (SVG, PDF) and tables (CSV, LaTeX).")
@answering
def assess(output: Path | None, **choices: Any) -> Answer:
    """Give intervals, baselines and an honest score. RUN may be another tool's CSV."""
    found = call(operations.assess, _request(**choices), output)
    blocks = assessment_blocks(found)
    if output:
        blocks.append(f"Wrote {output}.")
    return Answer(found.to_dict(), blocks_text(blocks))


@click.command()
@options.run
@click.option("--output", type=options.PATH, metavar="FILE", help="The page to write. Default: RUN/report.html.")
@_assessing
@answering
def report(output: Path | None, **choices: Any) -> Answer:
    """Write one self-contained HTML page about a run, which leads with its assessment."""
    page = call(operations.report, _request(**choices), output)
    return Answer({"run": str(choices["run"]), "output": str(page)}, f"Wrote {page}.")


@click.command()
@click.argument("folder", metavar="[DIR]", type=options.PATH, default="runs")
@answering
def runs(folder: Path) -> Answer:
    """List the runs in DIR, and how they differ.

    DIR is `runs` by default.
    """
    from parallel_trainer.housekeeping import list_runs

    listed = list_runs(folder)
    return Answer(listed.to_dict(), blocks_text(run_list_blocks(listed)))


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--dry-run", is_flag=True, help="Say what would go, and delete nothing.")
@answering
def clean(run: Path, dry_run: bool) -> Answer:
    """Delete the checkpoints that a run's finished folds no longer need."""
    from parallel_trainer.housekeeping import clean_run

    done = clean_run(run, dry_run, new_display())
    text = f"{'Would free' if dry_run else 'Freed'} {format_bytes(done.bytes)}, in {counted(done.files, 'file')}."
    return Answer(done.to_dict(), text if done.files else "There is nothing to free.")
