"""A model's buffers, twice over: the published values, and a private copy that a shard may overwrite.

The published values are always in the CPU's memory. The private copy is where the weights are.
"""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.runtime.weights import is_dense
from parallel_trainer.support import private_api
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.transfers import download, synchronize, upload

_ALIGNMENT_BYTES = 64
_SMALL_BYTES = 2**18  # which cost less to copy from a GPU than to compare there


class _PrivateCopy:
    def __init__(self, published: Tensor, live: Tensor) -> None:
        self._published, self._live = published.numpy(), live.numpy()

    def reset(self, revision: int) -> None:
        self._live[:] = self._published

    def capture(self) -> Callable[[], np.ndarray | None]:
        """Return a function that gives the private bytes, if they differ. Call it before the next `reset`."""
        return lambda: None if (self._live == self._published).all() else self._live


class _DeviceCopy:
    """Bytes cross to the device only when the published ones may have changed, and back if a shard changed some."""

    def __init__(self, published: Tensor, live: Tensor) -> None:
        self._published, self._live = published.view(torch.int64), live.view(torch.int64)
        self._mirror, self._revision = self._live, -1

    def reset(self, revision: int) -> None:
        if revision != self._revision:
            self._mirror, self._revision = upload(self._published, self._live.device), revision
        self._live.copy_(self._mirror)

    def capture(self) -> Callable[[], np.ndarray | None]:
        """As on the CPU, but the function is to be called once the device has caught up, however much later."""
        if self._live.nbytes <= _SMALL_BYTES:
            values, published = download(self._live), self._published.numpy()
            return lambda: None if np.array_equal(values.numpy(), published) else values.numpy().view(np.uint8)
        changed, kept = download(self._live.ne(self._mirror).any()), self._live.clone()
        return lambda: kept.cpu().numpy().view(np.uint8) if changed else None


class Buffers:
    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._initial = {name: buffer for name, buffer in model.named_buffers() if is_dense(buffer)}
        names = {id(buffer): name for name, buffer in self._initial.items()}
        # Every attribute that holds a buffer, with the buffer's name; None for one that is still empty.
        self.attributes = {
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
        self.nbytes = starts[-1] + _ALIGNMENT_BYTES  # the last few count the revisions

    def attach(self, block: Tensor, device: torch.device | None, *, publish: bool) -> None:
        """Use `block` for the published values; with `publish`, fill it from the model."""
        self._memory = memory = block[:-_ALIGNMENT_BYTES]
        self._revision = block[-_ALIGNMENT_BYTES:].numpy().data.cast("q")
        private = torch.zeros_like(memory, device=device)
        self._private, self._device = private, private.device
        for buffers, attribute in self._constants:
            buffers[attribute] = buffers[attribute].to(device, self._type(buffers[attribute]))
        self._copy = _PrivateCopy(memory, private) if device is None else _DeviceCopy(memory, private)
        self._published = self._views(memory)
        self._live = self._views(private)
        self._published_bytes = memory.numpy()
        self._slots = [
            (private_api.own_buffers(module), attribute, self._live.get(name or ""))
            for (module, attribute), name in self.attributes.items()
        ]
        self._arrays: dict[tuple[nn.Module, str], np.ndarray] = {}
        if publish:
            for name, buffer in self._initial.items():
                self.published[name].copy_(buffer.detach())
        self._initial = {}
        self.reset()

    @property
    def memory(self) -> Tensor:
        """The bytes of all published values. Ask again before each write: that is how a GPU's copy learns of it."""
        self._revision[0] += 1
        return self._memory

    @property
    def published(self) -> dict[str, Tensor]:
        """Views of `memory`, under the same rule."""
        self._revision[0] += 1
        return self._published

    def reset(self) -> None:
        """Give the model the published values."""
        if self._slots:
            self._copy.reset(self._revision[0])
            for buffers, attribute, live in self._slots:
                buffers[attribute] = live

    def put_aside(self) -> Callable[[], None]:
        """Return a function that gives the model the buffers of this moment again, after other shards."""
        held, values = [getattr(*owner, None) for owner in self.attributes], self._private.clone()

        def restore() -> None:
            self._private.copy_(values)
            for (buffers, attribute, _), tensor in zip(self._slots, held, strict=True):
                buffers[attribute] = tensor

        return restore

    def changes(self) -> dict[str, bytes]:
        """Return the bytes of each buffer that differs from its published value."""
        read = self.capture()
        if self._slots:
            synchronize(self._device)
        return read()

    def capture(self) -> Callable[[], dict[str, bytes]]:
        """Return a function that gives the `changes` of this moment, once the device has caught up."""
        if not self._slots:
            return dict
        for (buffers, attribute, live), owner in zip(self._slots, self.attributes, strict=True):
            if attribute not in buffers or buffers[attribute] is not live:
                self._take_over(*owner)
        if_changed = self._copy.capture()
        return lambda: self._differences(if_changed())

    def publish(self, changes: Mapping[str, bytes]) -> None:
        self._revision[0] += bool(changes)
        for name, value in changes.items():
            self._published_bytes[self._spans[name]] = np.frombuffer(value, np.uint8)

    def published_array(self, module: nn.Module, attribute: str) -> np.ndarray:
        self._revision[0] += 1
        if (module, attribute) not in self._arrays:
            self._arrays[module, attribute] = self.published[self.attributes[module, attribute] or ""].numpy()
        return self._arrays[module, attribute]

    def _differences(self, live_bytes: np.ndarray | None) -> dict[str, bytes]:
        if live_bytes is None:
            return {}
        values = {name: live_bytes[span].tobytes() for name, span in self._spans.items()}
        return {name: new for name, new in values.items() if new != self._published_bytes[self._spans[name]].tobytes()}

    def _take_over(self, module: nn.Module, attribute: str) -> None:
        """Copy in a buffer that the model assigned anew, as in `self.count = self.count + 1`."""
        name, new = self.attributes[module, attribute], getattr(module, attribute, None)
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
