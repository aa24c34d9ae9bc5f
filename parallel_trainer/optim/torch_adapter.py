"""Steps the weights with any `torch.optim` optimizer, also one that computes a batch again in a step, as SAM does."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, Self, cast

import torch
from torch import Tensor

from parallel_trainer.config.sections import Part
from parallel_trainer.optim.layout import Layout
from parallel_trainer.optim.method import Closure, Groups, LossAndGradient, Rates, undone_on_failure
from parallel_trainer.optim.torch_state import load_exactly, packed_state
from parallel_trainer.support.errors import InputError

Factory = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]

ClosureUse = Literal["line search", "after the gradient"] | None
"""A line search asks its closure for every gradient. SAM is given the first one, as any other optimizer is."""

_TORCH_CLASS = re.compile(r"torch\.optim:([A-Z]\w+)")
_known: dict[tuple[Any, str], ClosureUse] = {}


class TorchOptimizerAdapter:
    """`parameters` lie in the flat weights, in the layout's order. Without `groups`, the optimizer keeps its rates."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        parameters: Sequence[Tensor],
        groups: Groups,
        layout: Layout,
        weights: Tensor,
        *,
        with_closure: bool,
    ) -> None:
        self._optimizer, self._parameters, self._groups = optimizer, parameters, groups
        self._layout, self._weights = layout, weights
        self._views = [parameter.detach() for parameter in parameters]
        self._with_closure = with_closure
        self._has_modes = all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
        self._is_sparse = isinstance(optimizer, torch.optim.SparseAdam)
        self.rates = rates_of(optimizer.param_groups[0])
        if self._has_modes:
            cast(Any, optimizer).train()

    @classmethod
    def of(cls, factory: Factory, groups: Groups, layout: Layout, weights: Tensor, *, with_closure: bool) -> Self:
        """Build the optimizer, with views of the weights as its parameters."""
        views = layout.views(weights)
        members = [{"params": [views[index] for index in layout.members(mask)]} for mask in groups.values()]
        return cls(built(factory, members), views, groups, layout, weights, with_closure=with_closure)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A schedule-free optimizer moves the weights in `eval()`. Its `train()` would not restore them exactly."""
        if not self._has_modes:
            yield
            return
        own, optimizer = self._weights.clone(), cast(Any, self._optimizer)
        optimizer.eval()
        take_back(self._parameters, self._views)
        try:
            yield
        finally:
            optimizer.train()
            take_back(self._parameters, self._views)
            self._weights.copy_(own)

    def step(self, result: LossAndGradient, rates: Rates, closure: Closure) -> None:
        for factors, group in zip(self._groups, self._optimizer.param_groups, strict=False):
            set_rates(group, factors.applied(rates))
        self._hand_over(result)
        if self._with_closure:
            self._step_with_closure(result, closure)
        else:
            self._optimizer.step()
        take_back(self._parameters, self._views)
        self._drop_gradients()

    def _step_with_closure(self, first: LossAndGradient, closure: Closure) -> None:
        known = [first]

        def evaluate() -> Any:
            take_back(self._parameters, self._views)
            self._drop_gradients()
            result = known.pop() if known and self._weights.equal(before) else closure()
            known.clear()
            self._hand_over(result)
            return torch.tensor(result.loss, dtype=self._weights.dtype)

        with undone_on_failure(self, self._weights) as before:
            self._optimizer.step(evaluate)

    def _hand_over(self, result: LossAndGradient) -> None:
        """With a closure it gets copies, since it may keep a gradient while the next one is computed."""
        gradients = self._layout.views(result.gradient.clone() if self._with_closure else result.gradient)
        for index in self._layout.members(result.mask):
            # The tree adds dense gradients, so the rows that are not zero were the used ones.
            self._parameters[index].grad = gradients[index].to_sparse(1) if self._is_sparse else gradients[index]

    def _drop_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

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


def take_back(parameters: Sequence[Tensor], views: Sequence[Tensor]) -> None:
    """An optimizer that assigns `p.data = …` has moved that parameter out of the flat weights."""
    for parameter, view in zip(parameters, views, strict=True):
        if parameter.data_ptr() != view.data_ptr():
            parameter.data = view.copy_(parameter)


def factory_of(torch_class: Any, args: Mapping[str, Any]) -> Factory:
    """An argument such as `base_optimizer: torch.optim:SGD` stands for that class."""
    named = {key: _TORCH_CLASS.fullmatch(value) for key, value in args.items() if isinstance(value, str)}
    classes = {key: getattr(torch.optim, found[1], found[0]) for key, found in named.items() if found}
    return functools.partial(torch_class, **{**args, **classes})


def closure_use(torch_class: Any, part: Part) -> ClosureUse:
    """A signature does not tell, since SAM's closure is optional there. So it steps a few made-up weights."""
    key = torch_class, repr(part.args)
    if key not in _known:
        is_torchs = str(getattr(torch_class, "__module__", "")).startswith("torch.optim")
        factory = factory_of(torch_class, part.args)
        calls = [] if is_torchs else _trial_step(factory, with_closure=True) or []
        if requires_closure(torch_class) and calls[:1] != ["moved"]:
            _known[key] = "line search"
        elif "moved" in calls or (calls and _trial_step(factory, with_closure=False) is None):
            _known[key] = "after the gradient"
        else:
            _known[key] = None
    return _known[key]


def requires_closure(torch_class: Any) -> bool:
    step = getattr(torch_class, "step", None)
    closure = inspect.signature(step).parameters.get("closure") if callable(step) else None
    return closure is not None and closure.default is closure.empty


def _trial_step(factory: Factory, *, with_closure: bool) -> list[str] | None:
    """Return where the weights were at each call of the closure; None if the step fails."""
    weights, calls = torch.ones(2, 2), []
    weights.grad = weights.clone()

    def closure() -> Any:
        calls.append("in place" if weights.eq(1).all() else "moved")
        weights.grad = weights.clone()
        return weights.square().sum() / 2

    with suppress(Exception):
        optimizer = factory([{"params": [weights]}])
        getattr(optimizer, "train", bool)()
        if with_closure:
            optimizer.step(closure)
        else:
            optimizer.step()
        return calls
    return None
