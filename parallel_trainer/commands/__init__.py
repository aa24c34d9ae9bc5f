"""The command line: parse, call, print. Each command imports torch only after its input has been checked."""

import click

from parallel_trainer.commands import results, training
from parallel_trainer.commands.invoke import Program
from parallel_trainer.version import VERSION


@click.group(cls=Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(VERSION)
def program() -> None:
    """Cross-validate PyTorch models on many workers, with the same result bit for bit."""


for command in (
    training.inspect,
    training.init,
    training.train,
    training.sweep,
    training.verify,
    training.diff,
    training.replay,
    results.test,
    results.predict,
    results.export,
    results.assess,
    results.compare,
    results.report,
    results.runs,
    results.clean,
):
    program.add_command(command)
