"""Where a run is computed. None of it is part of the experiment."""

from typing import NamedTuple

from parallel_trainer.engine.devices import Gpus, choose_gpus
from parallel_trainer.engine.distributed.transport import Ranks
from parallel_trainer.engine.portable_kernels import pin_portable_kernels
from parallel_trainer.interface.requests import GpuChoice
from parallel_trainer.storage.provenance import current_platform


class Resources(NamedTuple):
    platform: dict[str, str]  # of whoever computes
    gpus: Gpus = Gpus()
    ranks: Ranks | None = None


def local_resources(wanted: GpuChoice) -> Resources:
    """Call it before the user's code is loaded, which may compute too."""
    pin_portable_kernels()
    gpus = choose_gpus(wanted)
    return Resources(current_platform() | gpus.platform, gpus)
