"""The command line: parse, call, print. Each command imports torch only after its input has been checked."""

import click

from parallel_trainer.commands import analysis, checks, housekeeping, inference, quickstart, training
from parallel_trainer.commands.output import Program
from parallel_trainer.version import VERSION


@click.group(cls=Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(VERSION)
def program() -> None:
    """Cross-validate PyTorch models on many workers, with the same result bit for bit."""


for command in (
    quickstart.inspect,
    quickstart.init,
    training.train,
    training.sweep,
    checks.verify,
    checks.diff,
    checks.replay,
    inference.test,
    inference.predict,
    inference.export,
    analysis.assess,
    analysis.compare,
    analysis.report,
    housekeeping.runs,
    housekeeping.clean,
):
    program.add_command(command)
