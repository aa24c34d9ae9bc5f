"""Steps the weights with any `torch.optim` optimizer, which is given views of them as its parameters."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from parallel_trainer.errors import InputError
from parallel_trainer.optim.layout import Layout
from parallel_trainer.optim.method import Closure, Groups, LossAndGradient
from parallel_trainer.optim.rules import Rates
from parallel_trainer.optim.state_packing import pack, unpack

Factory = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]


class TorchOptimizerAdapter:
    def __init__(self, factory: Factory, groups: Groups, layout: Layout, weights: Tensor) -> None:
        self._groups = groups
        self._layout = layout
        self._parameters = layout.views(weights)
        members = [{"params": [self._parameters[index] for index in layout.members(mask)]} for mask in groups.values()]
        self._optimizer = built(factory, members)
        self._weights = weights
        self._has_modes = all(callable(getattr(self._optimizer, name, None)) for name in ("train", "eval"))
        self._is_sparse = isinstance(self._optimizer, torch.optim.SparseAdam)
        self.rates = rates_of(self._optimizer.param_groups[0])
        if self._has_modes:
            self._optimizer.train()  # type: ignore[attr-defined]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A schedule-free optimizer moves the weights in `eval()`. Its `train()` would not restore them exactly."""
        if not self._has_modes:
            yield
            return
        own, optimizer = self._weights.clone(), cast(Any, self._optimizer)
        optimizer.eval()
        try:
            yield
        finally:
            optimizer.train()
            self._weights.copy_(own)

    def step(self, result: LossAndGradient, rates: Rates, closure: Closure) -> None:
        gradients = self._layout.views(result.gradient)
        for index, (parameter, gradient) in enumerate(zip(self._parameters, gradients, strict=True)):
            parameter.grad = None
            if (
                result.mask >> index & 1
            ):  # the tree adds dense gradients, so the rows that are not zero were the used ones
                parameter.grad = gradient.to_sparse(1) if self._is_sparse else gradient
        for factors, group in zip(self._groups, self._optimizer.param_groups, strict=True):
            set_rates(group, factors.applied(rates))
        self._optimizer.step()

    def forget_momentum(self) -> None:
        if isinstance(self._optimizer, torch.optim.SGD):
            self._optimizer.state.clear()

    def state_dict(self) -> dict[str, Tensor]:
        return packed_state(self._optimizer)

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        load_exactly(self._optimizer, tensors)


def built(factory: Factory, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    try:
        optimizer = factory(groups)
    except (ValueError, TypeError) as error:
        raise InputError(f"The optimizer refused its settings: {error}. Correct them.", "optimizer") from None
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"A {type(optimizer).__name__} is not a torch.optim.Optimizer. Name one.", "optimizer")
    return optimizer


def rates_of(group: Mapping[str, Any]) -> Rates:
    momentum = group["betas"][0] if "betas" in group else group.get("momentum")
    return Rates(float(group.get("lr") or 0), float(momentum or 0), float(group.get("weight_decay") or 0))


def set_rates(group: dict[str, Any], rates: Rates) -> None:
    group.update({key: value for key, value in rates._asdict().items() if group.get(key) is not None})
    if "betas" in group:
        group["betas"] = (rates.momentum, *group["betas"][1:])


def packed_state(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    return pack([type(optimizer).__name__, _settings(optimizer), optimizer.state_dict()], "optimizer")


def _settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Loading a state adds one key to the defaults, which must not make a resumed run's checkpoint differ."""
    return {key: value for key, value in optimizer.defaults.items() if key != "differentiable"}


def load_exactly(optimizer: torch.optim.Optimizer, tensors: Mapping[str, Tensor]) -> None:
    """Load a state without what `load_state_dict` does to it: it casts each tensor to its parameter's type."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    kind, defaults, saved = unpack(tensors, parameters[0].device)
    sizes = ([len(group["params"]) for group in groups] for groups in (saved["param_groups"], optimizer.param_groups))
    if kind != type(optimizer).__name__ or next(sizes) != next(sizes):
        raise KeyError(f"state of {type(optimizer).__name__} for these layers")
    changed = {key: value for key, value in _settings(optimizer).items() if defaults.get(key) != value}
    optimizer.load_state_dict(saved)
    for group in optimizer.param_groups:  # a warm start's own settings win over those of the run that it follows
        group.update(changed)
    for index, state in saved["state"].items():
        if isinstance(index, int):
            parameter = parameters[index]
            optimizer.state[parameter] = {
                name: torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                if isinstance(value, Tensor) and value.ndim > 1 and value.shape == parameter.shape
                else value
                for name, value in state.items()
            }
