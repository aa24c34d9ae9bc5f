"""`assess`, `compare` and `report`: the commands that read a run's results."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from parallel_trainer import operations
from parallel_trainer.commands import options
from parallel_trainer.commands.invoke import call
from parallel_trainer.commands.output import Answer, answering
from parallel_trainer.interface.requests import AssessRequest, ModelRequest, TrialChoice, named_baselines
from parallel_trainer.support.errors import InputError


@click.command()
@click.argument("run_a", type=options.PATH)
@click.argument("run_b", type=options.PATH, required=False)
@click.option(
    "--trial",
    "trials",
    type=options.TRIAL,
    multiple=True,
    metavar="N",
    help="A number or `best`; once for both sides, or once for each.",
)
@click.option("--metric", metavar="NAME", help="The figure to compare. Default: the one that ranks A's trials.")
@answering
def compare(run_a: Path, run_b: Path | None, trials: tuple[TrialChoice, ...], metric: str | None) -> Answer:
    """Is the difference between two runs more than noise?

    To compare two trials of one run, give the run once and --trial twice. In place of a run, give a CSV of another
    tool's predictions on the folds of RUN/folds.csv.
    """
    if len(trials) > 2 or (run_b is None and len(trials) < 2):
        raise InputError("Give two runs, or one run and two trials: compare RUN --trial 1 --trial 2.")

    from parallel_trainer.analysis.compare import compare_runs
    from parallel_trainer.interface.results import as_json
    from parallel_trainer.interface.tables import comparison_blocks
    from parallel_trainer.terminal.results import blocks_text

    trial_a, trial_b = (trials[0], trials[-1]) if trials else (None, None)
    comparison = compare_runs(run_a, run_b or run_a, trial_a, trial_b, metric)
    return Answer(as_json(comparison), blocks_text(comparison_blocks(comparison)))


def _assessing(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command the options that shape an assessment."""
    each = [
        click.option("--trial", type=options.TRIAL, metavar="N", help="One trial. Default: a search's own result."),
        click.option("--metric", metavar="NAME", help="The figure to lead with. Default: the one that ranks trials."),
        click.option(
            "--baselines",
            metavar="NAMES",
            help="constant, linear, boosting or file.py:estimator, with commas; or none. Default: the quick ones.",
        ),
        options.threshold,
        click.option("--by", multiple=True, metavar="COLUMN", help="Give figures for its subgroups. Repeatable."),
        click.option(
            "--importance/--no-importance", default=None, help="Permutation importance. Default: if it is quick."
        ),
        options.overrides,
    ]
    return functools.reduce(lambda own, option: option(own), reversed(each), command)


def _request(run: Path, trial: TrialChoice, overrides: Any, baselines: str | None, **choices: Any) -> AssessRequest:
    choices["by"] = tuple(choices["by"])
    return AssessRequest(
        ModelRequest(run, trial=trial, overrides=overrides), baselines=named_baselines(baselines), **choices
    )


@click.command()
@options.run
@_assessing
@click.option("--output", type=options.PATH, metavar="DIR", help="Write figures (SVG, PDF) and tables (CSV, LaTeX).")
@answering
def assess(output: Path | None, **choices: Any) -> Answer:
    """Give intervals, baselines and an honest score, without training."""
    found = call(operations.assess, _request(**choices), output)

    from parallel_trainer.interface.assessment import assessment_blocks
    from parallel_trainer.terminal.results import blocks_text

    return Answer(found.to_dict(), blocks_text([*assessment_blocks(found), *[f"Wrote {output}."] * bool(output)]))


@click.command()
@options.run
@click.option("--output", type=options.PATH, metavar="FILE", help="The page to write. Default: RUN/report.html.")
@_assessing
@answering
def report(output: Path | None, **choices: Any) -> Answer:
    """Write one self-contained HTML page about a run, which leads with its assessment."""
    page = call(operations.report, _request(**choices), output)
    return Answer({"run": str(choices["run"]), "output": str(page)}, f"Wrote {page}.")
