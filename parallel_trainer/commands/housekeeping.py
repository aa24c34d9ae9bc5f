"""`runs` and `clean`."""

from pathlib import Path

import click

from parallel_trainer.commands import options
from parallel_trainer.commands.output import Answer, answering
from parallel_trainer.support.text import counted


@click.command()
@click.argument("folder", metavar="[DIR]", type=options.PATH, default="runs")
@answering
def runs(folder: Path) -> Answer:
    """List the runs in DIR, and how they differ.

    DIR is `runs` by default.
    """
    from parallel_trainer.housekeeping.findings import run_list_blocks
    from parallel_trainer.housekeeping.listing import list_runs
    from parallel_trainer.terminal.results import blocks_text

    listed = list_runs(folder)
    return Answer(listed.to_dict(), blocks_text(run_list_blocks(listed)))


@click.command()
@click.argument("run", type=options.PATH)
@click.option("--dry-run", is_flag=True, help="Say what would go, and delete nothing.")
@answering
def clean(run: Path, dry_run: bool) -> Answer:
    """Delete the checkpoints that a run's finished folds no longer need."""
    from parallel_trainer.housekeeping.cleaning import clean_run
    from parallel_trainer.housekeeping.findings import format_bytes
    from parallel_trainer.terminal.progress import Display

    done = clean_run(run, dry_run, Display())
    text = f"{'Would free' if dry_run else 'Freed'} {format_bytes(done.bytes)}, in {counted(done.files, 'file')}."
    return Answer(done.to_dict(), text if done.files else "There is nothing to free.")
