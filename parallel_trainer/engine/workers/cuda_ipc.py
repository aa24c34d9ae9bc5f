"""The GPU memory of a fold on several workers. The coordinator owns all of it, so a worker's death frees none.

    coordinator's GPU            worker's GPU
    weights ───── copy ────────▶ mirror ───── CUDA IPC ──▶ worker
    gradients ◀── copy ───────── vectors ──── CUDA IPC ──▶ worker

A worker touches only its own GPU. Where that is the coordinator's too, nothing is copied.
"""

import inspect
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
import torch.multiprocessing.reductions
from torch import Tensor

from parallel_trainer.engine.devices import shareable_zeros
from parallel_trainer.processes.channel import Channel
from parallel_trainer.support import private_api
from parallel_trainer.support.transfers import synchronize
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.types.reduction import Gradient, GradientSum, Vectors


class HandleRequest(NamedTuple):
    """A worker's request for a gradient vector or, with None, for the weights."""

    vector: int | None


def open_handle(channel: Channel, vector: int | None = None) -> Tensor:
    channel.send(HandleRequest(vector))
    return pickle.loads(channel.receive())


class DeviceMemory:
    def __init__(self, flat_model: FlatModel, home: str) -> None:
        self._layout = flat_model.layout
        self._home = home
        self._weights = {home: flat_model.all_weights}
        self._frozen, self._revision = flat_model.frozen, flat_model.frozen.revision
        self._incoming = self.vectors(home)

    def vectors(self, device: str) -> Vectors:
        layout = self._layout
        return Vectors(layout, lambda number: shareable_zeros(layout.size, layout.dtype, device))

    def weights(self, device: str) -> Tensor:
        if device not in self._weights:
            home = self._weights[self._home]
            self._weights[device] = shareable_zeros(len(home), home.dtype, device).copy_(home)
        return self._weights[device]

    def publish(self) -> None:
        """Bring every mirror up to date, and finish all that still reads the last round's vectors."""
        changed = slice(self._layout.size if self._revision == self._frozen.revision else None)
        self._revision = self._frozen.revision
        for device, mirror in self._weights.items():
            if device != self._home:
                mirror[changed].copy_(self._weights[self._home][changed], non_blocking=True)
        for device in self._weights:
            synchronize(torch.device(device))
        self._incoming.release_all()

    def gather(self, node: GradientSum, device: str) -> None:
        for group, (vector, mask) in node.gradients.items() if device != self._home else ():
            arrived = self._incoming.take()
            arrived.flat.copy_(vector.flat, non_blocking=True)
            node.gradients[group] = Gradient(arrived, mask)


class IpcBuffers:
    """The tensors that one worker slot opens through CUDA IPC."""

    def __init__(self, memory: DeviceMemory, device: str) -> None:
        self.device = device
        self.vectors = memory.vectors(device)
        self._memory = memory
        self._counters: list[tuple[Any, int]] = []

    def export(self, request: HandleRequest) -> bytes:
        """Return what `open_handle` makes a tensor of."""
        tensor = self._memory.weights(self.device) if request.vector is None else self.vectors[request.vector].flat
        synchronize(tensor.device)
        rebuild, arguments = torch.multiprocessing.reductions.reduce_tensor(tensor)
        named = inspect.signature(rebuild).bind(*arguments).arguments
        if "ref_counter_handle" in named:
            self._counters.append((named["ref_counter_handle"], named["ref_counter_offset"]))
        return bytes(ForkingPickler.dumps(_Recipe(rebuild, arguments)))

    def release_handles(self) -> None:
        """Release the handles of a worker that has died. Torch would keep the memory for ever, and warn at the exit."""
        while self._counters:
            private_api.release_cuda_ipc_counter(*self._counters.pop())


class _Recipe:
    def __init__(self, *recipe: Any) -> None:
        self._recipe = recipe

    def __reduce__(self) -> Any:
        return self._recipe
