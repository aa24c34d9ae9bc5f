"""A model's buffers, twice over: the published values, and a private copy that a shard may overwrite.

The published values are always in the CPU's memory. The private copy is where the weights are.
"""

import itertools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer import private_api
from parallel_trainer.errors import InputError
from parallel_trainer.training.model.saved_state import is_dense

_ALIGNMENT_BYTES = 64


class _PrivateCopy:
    def __init__(self, published: Tensor, live: Tensor) -> None:
        self._published, self._live = published.numpy(), live.numpy()

    def reset(self) -> None:
        self._live[:] = self._published

    def if_changed(self) -> np.ndarray | None:
        return None if (self._live == self._published).all() else self._live


class _DeviceCopy:
    """Bytes cross to the device only when the published ones have changed, and back only when a shard changed some."""

    def __init__(self, published: Tensor, live: Tensor) -> None:
        self._published, self._live = published, live
        self._sent, self._mirror = torch.zeros_like(published), torch.zeros_like(live)

    def reset(self) -> None:
        self._live.copy_(self._current_mirror())

    def if_changed(self) -> np.ndarray | None:
        return None if torch.equal(self._live, self._current_mirror()) else self._live.cpu().numpy()

    def _current_mirror(self) -> Tensor:
        if not np.array_equal(self._sent.numpy(), self._published.numpy()):
            self._mirror.copy_(self._sent.copy_(self._published))
        return self._mirror


class Buffers:
    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._initial = {name: buffer for name, buffer in model.named_buffers() if is_dense(buffer)}
        names = {id(buffer): name for name, buffer in self._initial.items()}
        # Every attribute that holds a buffer, with the buffer's name; None for one that is still empty.
        self._attributes = {
            (module, attribute): names.get(id(buffer))
            for module in model.modules()
            for attribute, buffer in private_api.own_buffers(module).items()
            if buffer is None or is_dense(buffer)
        }
        # Sparse and quantized buffers, such as a graph's adjacency matrix, stay outside the block, as constants.
        self._constants = [
            (private_api.own_buffers(module), attribute)
            for module in model.modules()
            for attribute, buffer in private_api.own_buffers(module).items()
            if buffer is not None and not is_dense(buffer)
        ]
        sizes = [buffer.numel() * self._type(buffer).itemsize for buffer in self._initial.values()]
        starts = [0, *itertools.accumulate(-(-size // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for size in sizes)]
        self._spans = {
            name: slice(at, at + size) for name, at, size in zip(names.values(), starts, sizes, strict=False)
        }
        self.nbytes = starts[-1]

    def attach(self, memory: Tensor, device: torch.device | None, *, publish: bool) -> None:
        """Use `memory` for the published values; with `publish`, fill it from the model."""
        private = torch.zeros_like(memory, device=device)
        self.memory = memory
        for buffers, attribute in self._constants:
            buffers[attribute] = buffers[attribute].to(device, self._type(buffers[attribute]))
        self._copy = _PrivateCopy(memory, private) if device is None else _DeviceCopy(memory, private)
        self.published = self._views(memory)
        self._live = self._views(private)
        self._published_bytes = memory.numpy()
        self._slots = [
            (private_api.own_buffers(module), attribute, self._live.get(name or ""))
            for (module, attribute), name in self._attributes.items()
        ]
        self._arrays: dict[tuple[nn.Module, str], np.ndarray] = {}
        if publish:
            for name, buffer in self._initial.items():
                self.published[name].copy_(buffer.detach())
        self._initial = {}
        self.reset()

    def reset(self) -> None:
        """Give the model the published values."""
        if self._slots:
            self._copy.reset()
            for buffers, attribute, live in self._slots:
                buffers[attribute] = live

    def changes(self) -> dict[str, bytes]:
        """Return the bytes of each buffer that differs from its published value."""
        if not self._slots:
            return {}
        for (buffers, attribute, live), owner in zip(self._slots, self._attributes, strict=True):
            if attribute not in buffers or buffers[attribute] is not live:
                self._take_over(*owner)
        if (live_bytes := self._copy.if_changed()) is None:
            return {}
        values = {name: live_bytes[span].tobytes() for name, span in self._spans.items()}
        return {name: new for name, new in values.items() if new != self._published_bytes[self._spans[name]].tobytes()}

    def publish(self, changes: Mapping[str, bytes]) -> None:
        for name, value in changes.items():
            self._published_bytes[self._spans[name]] = np.frombuffer(value, np.uint8)

    def published_array(self, module: nn.Module, attribute: str) -> np.ndarray:
        if (module, attribute) not in self._arrays:
            self._arrays[module, attribute] = self.published[self._attributes[module, attribute] or ""].numpy()
        return self._arrays[module, attribute]

    def _take_over(self, module: nn.Module, attribute: str) -> None:
        """Copy in a buffer that the model assigned anew, as in `self.count = self.count + 1`."""
        name, new = self._attributes[module, attribute], getattr(module, attribute, None)
        if name is not None and new is not None and new.shape == self._live[name].shape:
            self._live[name].copy_(new.detach())
        elif private_api.is_persistent(module, attribute):  # the others are caches, and are made again
            raise InputError(
                f"The buffer {name or attribute} of {type(module).__name__} changed its shape. Give it its final "
                "shape in __init__ or, if it is only a cache, register it with persistent=False.",
                "model",
            )

    def _type(self, buffer: Tensor) -> torch.dtype:
        return self._dtype if buffer.is_floating_point() else buffer.dtype

    def _views(self, memory: Tensor) -> dict[str, Tensor]:
        # .data gives each view a version counter of its own: autograd must not see a write to a neighbour.
        return {
            name: memory[self._spans[name]].view(self._type(buffer)).view(buffer.shape).data
            for name, buffer in self._initial.items()
        }
