"""The GPU memory of a fold on several workers. The coordinator owns all of it, so a worker's death frees none.

    coordinator's GPU            worker's GPU
    weights ───── copy ────────▶ mirror ───── lent to ───▶ worker
    gradients ◀── copy ───────── vectors ──── lent to ───▶ worker

A worker touches only its own GPU. Where that is the coordinator's too, nothing is copied.
"""

import inspect
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
import torch.multiprocessing.reductions
from torch import Tensor

from parallel_trainer.engine.channel import Channel
from parallel_trainer.engine.devices import synchronize
from parallel_trainer.training.network import Network
from parallel_trainer.training.partial import Gradient, Partial, Vectors


class Wanted(NamedTuple):
    """A worker's request for a gradient vector or, with None, for the weights."""

    vector: int | None


def borrow(channel: Channel, vector: int | None = None) -> Tensor:
    channel.send(Wanted(vector))
    return pickle.loads(channel.receive())


class DeviceMemory:
    def __init__(self, network: Network, home: str) -> None:
        self._layout = network.layout
        self._home = home
        self._weights = {home: network.weights}
        self._arrivals = self.vectors(home)

    def vectors(self, device: str) -> Vectors:
        layout = self._layout
        return Vectors(layout, lambda number: torch.zeros(layout.size, dtype=layout.dtype, device=device))

    def weights(self, device: str) -> Tensor:
        if device not in self._weights:
            self._weights[device] = self._weights[self._home].to(device, copy=True)
        return self._weights[device]

    def publish(self) -> None:
        """Bring every mirror up to date, and finish all that still reads the last round's vectors."""
        for device, mirror in self._weights.items():
            if device != self._home:
                mirror.copy_(self._weights[self._home], non_blocking=True)
        for device in self._weights:
            synchronize(torch.device(device))
        self._arrivals.give_back_all()

    def bring_home(self, partial: Partial, device: str) -> None:
        for lane, (vector, mask) in partial.gradients.items() if device != self._home else ():
            arrived = self._arrivals.take()
            arrived.flat.copy_(vector.flat, non_blocking=True)
            partial.gradients[lane] = Gradient(arrived, mask)


class Loans:
    """What one place for a worker has on its GPU."""

    def __init__(self, memory: DeviceMemory, device: str) -> None:
        self.device = device
        self.vectors = memory.vectors(device)
        self._memory = memory
        self._counters: list[tuple[Any, int]] = []

    def lend(self, wanted: Wanted) -> bytes:
        """Return what `borrow` makes a tensor of."""
        tensor = self._memory.weights(self.device) if wanted.vector is None else self.vectors[wanted.vector].flat
        synchronize(tensor.device)
        rebuild, arguments = torch.multiprocessing.reductions.reduce_tensor(tensor)
        named = inspect.signature(rebuild).bind(*arguments).arguments
        if "ref_counter_handle" in named:
            self._counters.append((named["ref_counter_handle"], named["ref_counter_offset"]))
        return bytes(ForkingPickler.dumps(_Recipe(rebuild, arguments)))

    def write_off(self) -> None:
        """Return a dead worker's loans for it. Torch would keep the memory for ever, and warn at the exit."""
        while self._counters:
            torch.UntypedStorage._release_ipc_counter_cuda(*self._counters.pop())


class _Recipe:
    def __init__(self, *recipe: Any) -> None:
        self._recipe = recipe

    def __reduce__(self) -> Any:
        return self._recipe
