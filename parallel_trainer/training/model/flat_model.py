"""A model with flat parameters: its weights and buffers live in one block of memory, which processes can share.

Frozen weights can lie apart from the rest, so that no gradient, optimizer state or checkpoint holds them.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from parallel_trainer.optim.layout import Layout
from parallel_trainer.runtime.weights import dense_state, is_dense
from parallel_trainer.support import private_api
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.model.batch_norm import BatchNorms
from parallel_trainer.training.model.buffers import Buffers
from parallel_trainer.training.types import hooks
from parallel_trainer.training.types.fingerprint import hash_tensors


class _FlatParameter(nn.Parameter):
    """A parameter whose `.data` neither hides a write nor moves it out of the flat weights."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.data_ptr() != self.data_ptr():
            self.detach().copy_(value.detach())


def private_memory(nbytes: int) -> Tensor:
    return torch.zeros(nbytes, dtype=torch.uint8)


class Frozen:
    """The weights that lie apart."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], dtype: torch.dtype) -> None:
        self.parameters = parameters
        self.layout = Layout(parameters, dtype)
        self.revision = 0
        """Rises when they may have been written, as by a warm start."""
        self._digests: dict[int, str] = {}

    def __bool__(self) -> bool:
        return bool(self.parameters)

    def tensors(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.parameters.items()}

    @property
    def digest(self) -> str:
        if self.revision not in self._digests:
            digest = xxhash.xxh3_128()
            hash_tensors(digest, self.tensors())
            self._digests = {self.revision: digest.hexdigest() if self else ""}
        return self._digests[self.revision]

    def among(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the frozen entries of a state dict, under whichever names."""
        places = {parameter.data_ptr() for parameter in self.parameters.values()}
        return {name: tensor for name, tensor in state.items() if tensor.data_ptr() in places}


class FlatModel:
    """`allocate(nbytes)` gives the block. With `publish`, it is filled from the model; otherwise it is kept.

    With `on_device(nbytes)`, the weights lie where that says, and the block holds the published buffers alone.
    """

    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype,
        allocate: Callable[[int], Tensor] = private_memory,
        *,
        frozen: Collection[nn.Parameter] = (),
        publish: bool = True,
        on_device: Callable[[int], Tensor] | None = None,
    ) -> None:
        self.module = model
        named = {name: p for name, p in model.named_parameters() if p.is_floating_point() or p.is_complex()}
        _check_kinds(model)
        _check_ties(named)
        self.parameters = list(named.values())
        self.built_frozen = {name: one for name, one in named.items() if not one.requires_grad}
        self.frozen = Frozen({name: one for name, one in named.items() if one in frozen}, dtype)
        # A frozen parameter keeps its number, and takes no room.
        empty = {
            name: torch.empty([0] * max(1, one.ndim), device="meta") for name, one in self.frozen.parameters.items()
        }
        self.layout = Layout({**named, **empty}, dtype)
        self.buffers = Buffers(model, dtype)
        of_weights = self.layout.nbytes + self.frozen.layout.nbytes
        self.nbytes = of_weights + self.buffers.nbytes
        memory = allocate(self.nbytes)
        self.all_weights = (on_device(of_weights) if on_device else memory[:of_weights]).view(dtype)
        self.weights, self.frozen_weights = self.all_weights[: self.layout.size], self.all_weights[self.layout.size :]
        views = dict(zip(named, self.layout.views(self.weights), strict=True))
        views |= zip(self.frozen.parameters, self.frozen.layout.views(self.frozen_weights), strict=True)
        for name, parameter in named.items():
            if publish:
                views[name].copy_(parameter.detach())
            parameter.grad = None
            private_api.set_data(parameter, views[name])
            if type(parameter) is nn.Parameter:
                parameter.__class__ = _FlatParameter
        for parameter in model.parameters():
            if on_device and parameter.device != self.weights.device:  # of whole numbers, and so outside the layout
                parameter.data = parameter.data.to(self.weights.device)
        self.buffers.attach(memory[of_weights:], self.weights.device if on_device else None, publish=publish)
        self.batch_norms = BatchNorms(model)
        self._modules = list(model.modules())
        self._owners: list[tuple[str, Any, str, nn.Parameter]] = [
            (f"{prefix}.{attribute}".lstrip("."), private_api.own_parameters(module), attribute, parameter)
            for prefix, module in model.named_modules()
            for attribute, parameter in private_api.own_parameters(module).items()
            if parameter is not None
        ]
        self._mode: tuple[bool, list[bool]] | None = None
        if hooks.active is not None:
            hooks.active.model(model)

    def set_mode(self, training: bool) -> None:
        """Call `model.train(training)`, unless every module is still as the last such call left it."""
        if self._mode != (training, [module.training for module in self._modules]):
            versions = self.versions()
            self.module.train(training)
            self.refuse_writes(versions, "The model's train()")
            self._mode = training, [module.training for module in self._modules]

    def mask_of(self, parameters: Collection[Tensor]) -> int:
        chosen = set(parameters)
        return sum(1 << index for index, parameter in enumerate(self.parameters) if parameter in chosen)

    def forget_mode(self) -> None:
        self._mode = None

    def versions(self) -> list[int]:
        """Return a count of writes for each parameter, or -1 for one that the model has replaced."""
        return [
            -1 if attribute not in owner or owner[attribute] is not parameter else private_api.write_count(parameter)
            for _, owner, attribute, parameter in self._owners
        ]

    def refuse_writes(self, since: list[int], culprit: str) -> None:
        versions = self.versions()
        if versions != since:
            changed = (owner[0] for owner, now, then in zip(self._owners, versions, since, strict=True) if now != then)
            raise InputError(
                f'{culprit} writes to the parameter "{next(changed)}", as Embedding(max_norm=…) does, so shards '
                "would see different weights. Move the write to a function named in optimizer.constraint.",
                "model",
            )

    def edit(self, function: Callable[[nn.Module], Any]) -> None:
        """Let `function` change the published weights and buffers."""
        self.buffers.reset()
        with torch.no_grad():
            function(self.module)
        self.frozen.revision += 1
        for name, owner, attribute, parameter in self._owners:
            if attribute not in owner or owner[attribute] is not parameter:
                raise InputError(f'The parameter "{name}" was replaced. Change it in place, as with copy_().')
        self.buffers.publish(self.buffers.changes())

    def tensors(self) -> dict[str, Tensor]:
        """Return views of all that training changes: each parameter and buffer, once."""
        weights = {name: p.detach() for name, p in zip(self.layout.names, self.parameters, strict=True)}
        return {
            name: one for name, one in weights.items() if name not in self.frozen.parameters
        } | self.buffers.published

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Frozen weights are taken too, if they are given."""
        for name in self.frozen.parameters.keys() & tensors.keys():
            self.frozen.parameters[name].detach().copy_(tensors[name])
            self.frozen.revision += 1
        for name, view in self.tensors().items():
            view.copy_(tensors[name])

    def state_dict(self) -> dict[str, Tensor]:
        """Return views of the tensors in the model's own `state_dict()`, at their published values."""
        self.buffers.reset()
        return dense_state(self.module)


def _check_kinds(model: nn.Module) -> None:
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.is_meta:
            raise InputError(f'"{name}" is on the meta device, and so has no values. Build it on the CPU.', "model")
        if isinstance(tensor, nn.Parameter) and not is_dense(tensor):
            kind = "quantized" if tensor.is_quantized else "sparse"
            message = f'The parameter "{name}" is {kind}, and only dense ones can be trained.'
            raise InputError(
                f"{message} Make its values the parameter or, if it is constant, make it a buffer.", "model"
            )


def _check_ties(parameters: Mapping[str, Tensor]) -> None:
    seen: dict[int, str] = {}
    for name, parameter in parameters.items():
        other = seen.setdefault(parameter.data_ptr(), name) if parameter.numel() else name
        if other != name:
            raise InputError(
                f'"{other}" and "{name}" are two parameters over the same memory. To tie them, '
                "assign the parameter itself (b.weight = a.weight); otherwise clone one.",
                "model",
            )
