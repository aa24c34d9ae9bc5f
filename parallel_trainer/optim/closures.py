"""Tells which optimizers compute a batch again within a step, as SAM does, and undoes a step that is cut short."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal

import torch
from torch import Tensor

from parallel_trainer.config.sections import Part
from parallel_trainer.optim.method import Method

Factory = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]

ClosureUse = Literal["line search", "after the gradient"] | None
"""A line search asks its closure for every gradient. SAM is given the first one, as any other optimizer is."""

_TORCH_CLASS = re.compile(r"torch\.optim:([A-Z]\w+)")
_known: dict[tuple[Any, str], ClosureUse] = {}


def factory_of(torch_class: Any, args: Mapping[str, Any]) -> Factory:
    """An argument such as `base_optimizer: torch.optim:SGD` stands for that class."""
    named = {key: _TORCH_CLASS.fullmatch(value) for key, value in args.items() if isinstance(value, str)}
    classes = {key: getattr(torch.optim, found[1], found[0]) for key, found in named.items() if found}
    return functools.partial(torch_class, **{**args, **classes})


def closure_use(torch_class: Any, part: Part) -> ClosureUse:
    """A signature does not tell, since SAM's closure is optional there. So it steps a few made-up weights."""
    if (key := (torch_class, repr(part.args))) not in _known:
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
        optimizer.step(*[closure] * with_closure)
        return calls
    return None


@contextmanager
def undone_on_failure(method: Method, weights: Tensor) -> Iterator[Tensor]:
    """A stop may come in the middle of a step, and its checkpoint must be of the round's boundary.

    Yields a copy of the weights as they were.
    """
    before, state = weights.clone(), {name: tensor.clone() for name, tensor in method.state_dict().items()}
    try:
        yield before
    except BaseException:
        weights.copy_(before)
        method.load_state_dict(state)
        raise
