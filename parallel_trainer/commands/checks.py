"""`verify`, `diff` and `replay`: the commands that check the promise."""

from pathlib import Path
from typing import Any

import click

from parallel_trainer import operations
from parallel_trainer.commands import options
from parallel_trainer.commands.invoke import call
from parallel_trainer.commands.output import Answer, answering
from parallel_trainer.config.loading import check_config, read_config
from parallel_trainer.interface import requests
from parallel_trainer.interface.requests import FoldLabel, ModelRequest, TrialChoice


@click.command()
@options.config
@options.fold(1, "The fold, from 1 (the default), or `all`.")
@click.option(
    "--threads", "--workers", type=requests.number_list, metavar="1,2,8", help="The worker counts. Default: 1,2,3."
)
@click.option("--full", is_flag=True, help="Train the whole fold each time, and not its first 100 steps.")
@options.gpus
@options.trial
@options.overrides
@answering
def verify(
    config: Path | None,
    fold: FoldLabel,
    threads: list[int] | None,
    full: bool,
    overrides: dict[str, Any],
    **choice: Any,
) -> Answer:
    """Is this experiment reproducible, and if not, why not?

    Trains one fold on each number of workers, once again, once with a worker killed, and once stopped and resumed,
    all in a temporary folder. The exit status is 0 only if all give the same bits.
    """
    counts, checked = requests.checked_counts(threads), check_config(read_config(config), overrides)
    request = requests.train_request(checked, sweep=False, folds=[fold], threads=None, **choice)
    result = call(operations.verify, request, counts, full, portable=request.portable)

    from parallel_trainer.terminal.checks import verification_text

    return Answer(result.to_dict(), verification_text(result), result.ok)


@click.command()
@click.argument("run_a", type=options.PATH)
@click.argument("run_b", type=options.PATH)
@options.fold(None, "One fold. Default: every fold that both runs have begun.")
@options.trial
@answering
def diff(run_a: Path, run_b: Path, fold: FoldLabel | None, trial: TrialChoice) -> Answer:
    """Where did two runs part?

    Compares their config, data, code, platform, histories and tensors. The exit status is 1 if anything differs.
    """
    result = call(operations.diff, run_a, run_b, fold, trial)

    from parallel_trainer.terminal.checks import difference_text

    return Answer(result.to_dict(), difference_text(result), result.ok)


@click.command()
@options.run
@options.fold(None, "One fold. Default: every finished fold.")
@click.option("--data", type=options.PATH, metavar="PATH", help="Where the data lies now, if it has moved.")
@options.trial
@options.threads
@options.gpus
@options.overrides
@options.expect
@answering
def replay(data: Path | None, threads: int | None, gpus: str | None, expect: str | None, **choice: Any) -> Answer:
    """Train again from a run's record, and compare every epoch.

    This runs the code that the folder holds, so replay only folders that you trust. The folder is not changed.
    """
    choice["overrides"] |= {"data.path": str(data.absolute())} if data else {}
    arguments = requests.replay_arguments(ModelRequest(**choice), threads, gpus, expect)
    result = call(operations.replay, *arguments, portable=arguments[0].portable)

    from parallel_trainer.terminal.checks import replay_text

    return Answer(result.to_dict(), replay_text(result), result.ok)
