"""Shared memory without a name: the kernel frees it with its last user, so no crash can leak it.

On Linux it is a memfd, which the size of /dev/shm does not limit.
"""

import mmap
import os
import tempfile

import torch
from torch import Tensor

from parallel_trainer.optim.layout import Layout
from parallel_trainer.support.errors import TrainingError
from parallel_trainer.training.types.reduction import Vectors


class SharedFile:
    """A file in memory that grows as parts of it are mapped. Maps outlive `close`."""

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None and hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("parallel-trainer")
        elif descriptor is None:
            descriptor, name = tempfile.mkstemp()
            os.unlink(name)  # noqa: PTH108
        self.descriptor = descriptor

    def map(self, nbytes: int, offset: int = 0) -> mmap.mmap:
        try:
            if os.fstat(self.descriptor).st_size < offset + nbytes:
                os.ftruncate(self.descriptor, offset + nbytes)
            return mmap.mmap(self.descriptor, nbytes, offset=offset)
        except OSError as error:
            raise TrainingError(
                f"Cannot share {nbytes / 2**20:.1f} MiB more with the workers: {error.strerror}. "
                "Lower --threads or train.batches_per_round, or raise the limits that `ulimit -a` shows."
            ) from None

    def tensor(self, nbytes: int, offset: int = 0) -> Tensor:
        return torch.frombuffer(self.map(nbytes, offset), dtype=torch.uint8)

    def close(self) -> None:
        os.close(self.descriptor)


class WorkerBuffers:
    """What one worker writes and the coordinator reads: its gradient vectors, and how far it has come."""

    IDLE = -1

    def __init__(self, file: SharedFile, layout: Layout) -> None:
        self.file = file
        page = mmap.ALLOCATIONGRANULARITY
        stride = -(-layout.nbytes // page) * page
        self.vectors = Vectors(
            layout, lambda number: file.tensor(layout.nbytes, page + number * stride).view(layout.dtype)
        )
        self.position = memoryview(file.map(8)).cast("q")  # [0]: which of its shards it is computing, or IDLE
