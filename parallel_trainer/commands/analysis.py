"""`compare` and `report`: the commands that read a run's results."""

from pathlib import Path

import click

from parallel_trainer.commands import options
from parallel_trainer.commands.output import Answer, answering
from parallel_trainer.errors import InputError
from parallel_trainer.interface.requests import TrialChoice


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

    To compare two trials of one run, give the run once and --trial twice.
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


@click.command()
@options.run
@click.option("--output", type=options.PATH, metavar="FILE", help="The page to write. Default: RUN/report.html.")
@click.option("--trial", type=options.TRIAL, metavar="N", help="The trial to show in detail. Default: the best.")
@answering
def report(run: Path, output: Path | None, trial: TrialChoice) -> Answer:
    """Write one self-contained HTML page about a run."""
    from parallel_trainer.analysis.report import write_report

    page = write_report(run, output, trial)
    return Answer({"run": str(run), "output": str(page)}, f"Wrote {page}.")
