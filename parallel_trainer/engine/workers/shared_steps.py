"""Workers add, divide and step a long vector between them, each its own run of fixed blocks, behind one barrier.

Such a step writes the weights, so a worker that is lost in it leaves them half stepped. Only a supervised coordinator
shares steps: it then ends itself, and the fold goes on from its last checkpoint.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from parallel_trainer.config.schema import Config
from parallel_trainer.engine.workers.shared_memory import SharedFile
from parallel_trainer.optim.layout import Layout
from parallel_trainer.optim.rules import RULES
from parallel_trainer.optim.threaded import Work
from parallel_trainer.processes.channel import Channel

_BLOCK = 2**16  # elements; a block of each vector stays in the cache from its sum to its step
_FEWEST_BLOCKS = 4

Place = tuple[int, int]
"""A vector's file, by the order in which the worker got them, and its offset in bytes."""


class StepShare(NamedTuple):
    """The message to a worker. The descriptors of `new_files` files follow it."""

    work: list[tuple[Callable[..., object], list[Place]]]
    number: int  # of the worker
    workers: int
    new_files: int


def can_share_steps(config: Config, layout: Layout) -> bool:
    """Nothing may look at the gradient between its sum and the step."""
    optimizer = config.optimizer
    looks: object = optimizer.clip_value or optimizer.clip_norm or optimizer.caffe_biases or config.layers
    looks = looks or config.logging.every_steps or config.joins_shards or config.has_own_steps
    is_plain = optimizer.name in RULES and not looks and config.train.batches_per_round == 1
    return is_plain and layout.size >= _FEWEST_BLOCKS * _BLOCK


def do_share(work: Sequence[Work], index: int, workers: int) -> None:
    size = work[0][1][0].numel()
    blocks = range(0, size, _BLOCK)
    for start in blocks[len(blocks) * index // workers : len(blocks) * (index + 1) // workers]:
        for function, vectors in work:
            function(*(vector[start : start + _BLOCK] for vector in vectors))


class StepWorker:
    """A worker's maps of the vectors of all."""

    def __init__(self, layout: Layout) -> None:
        self._files: list[SharedFile] = []
        self._vector = functools.cache(lambda file, at: self._files[file].tensor(layout.nbytes, at).view(layout.dtype))

    def step(self, share: StepShare, channel: Channel) -> None:
        for _ in range(share.new_files):
            self._files += map(SharedFile, channel.receive_descriptors(1))
        work = [(function, [self._vector(*place) for place in places]) for function, places in share.work]
        do_share(work, share.number, share.workers)


def place_of(vector: Tensor, files: Sequence[SharedFile], spare: Callable[[], Tensor]) -> Place:
    """A vector that lies in none of the files, as the optimizer's state does at first, is moved to a `spare` one."""
    for number, file in enumerate(files):
        if (offset := file.offsets.get(vector.data_ptr())) is not None:
            return number, offset
    vector.data = spare().copy_(vector)
    return place_of(vector, files, spare)
