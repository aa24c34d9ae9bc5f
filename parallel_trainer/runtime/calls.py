"""The ways in which the user's code is called. Training, `predict` and an export all call it through these."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch import Tensor, nn

from parallel_trainer.runtime.batches import WHOLE
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.seeds import Purpose, seed_globals
from parallel_trainer.support.text import listing

Field = str | int | None
"""`model.output`: the key, attribute or position of what counts as the model's output."""

_NO_FORWARD = ("_forward_unimplemented", "LightningModule.forward")


class Steps(Protocol):
    """The keys of `sequences` that say how a model takes time steps."""

    @property
    def per_step(self) -> bool: ...

    @property
    def axes(self) -> list[int] | None: ...


def call(model: nn.Module, inputs: Any, **more: Any) -> Any:
    if isinstance(inputs, tuple):
        return model(*inputs, **more)
    return model(**inputs, **more) if isinstance(inputs, Mapping) else model(inputs, **more)


def model_output(model: nn.Module, inputs: Any, field: Field, targets_as: str | None = None) -> Any:
    """Return the output for a shard that has no targets. A model that takes them as `targets_as` is given None."""
    if getattr(model.forward, "__qualname__", None) in _NO_FORWARD:
        raise InputError(f"{type(model).__name__} has no forward, so it cannot predict or be scored. Add one.", "model")
    if type(inputs) is dict and WHOLE in inputs:
        inputs = (inputs[WHOLE],)
    return pick(call(model, inputs, **({targets_as: None} if targets_as else {})), field, "model.output")


def step_through(steps: Steps, model: nn.Module, frames: Tensor, state: Any, *, carries: bool) -> tuple[Any, Any]:
    """Return the output for frames of (rows, steps, …), and the state after them."""
    if steps.per_step:
        output = model(frames.flatten(0, 1))
        return output.unflatten(0, frames.shape[:2]) if isinstance(output, Tensor) else output, None
    frames = (frames.permute(steps.axes) if steps.axes else frames).contiguous()
    if not carries:
        return model(frames), None
    pair = model(frames, state=state)
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise InputError("The model's forward takes `state`, so it must return the pair (output, state).", "model")
    return pair


def pick(output: Any, field: Field, key: str) -> Any:
    if field is None:
        return output
    try:
        by_key = isinstance(output, Mapping) or (isinstance(field, int) and not isinstance(output, Tensor))
        return output[field] if by_key else getattr(output, str(field))
    except (LookupError, AttributeError, TypeError):
        has = f" with {listing(output)}" if isinstance(output, Mapping) else ""
        raise InputError(
            f"{key} is {field!r}, but the model gives a {type(output).__name__}{has}. Correct it.", key
        ) from None


def takes(function: Callable[..., Any], parameter: str) -> bool:
    try:
        return parameter in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def bound(found: Callable[..., Any], args: Mapping[str, Any]) -> Callable[..., Any]:
    """Give a part that is called with data its `args`. A class is instantiated, and a function keeps them."""
    if inspect.isclass(found):
        seed_globals(0, Purpose.IMPORT)
        instance: Any = found(**args)
        return instance
    return functools.partial(found, **args) if args else found
