"""Where a run is computed. None of it is part of the experiment."""

from typing import NamedTuple

from parallel_trainer.engine.devices import Gpus, choose_gpus
from parallel_trainer.engine.portable import settle_kernels
from parallel_trainer.engine.ranks import Ranks
from parallel_trainer.experiment.recording import platform_with
from parallel_trainer.experiment.requests import GpuChoice


class Setting(NamedTuple):
    platform: dict[str, str]  # of whoever computes
    gpus: Gpus = Gpus()
    ranks: Ranks | None = None


def local_setting(wanted: GpuChoice) -> Setting:
    """Call it before the user's code is loaded, which may compute too."""
    settle_kernels()
    gpus = choose_gpus(wanted)
    return Setting(platform_with(gpus.platform), gpus)
