"""Calls a model: on a shard's inputs as they come, or on a chunk of time steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing

if TYPE_CHECKING:  # an export does without pydantic
    from parallel_trainer.config.schema import Config


def call(model: nn.Module, inputs: Any, **more: Any) -> Any:
    if isinstance(inputs, tuple):
        return model(*inputs, **more)
    return model(**inputs, **more) if isinstance(inputs, Mapping) else model(inputs, **more)


def step_through(config: Config, model: nn.Module, frames: Tensor, state: Any, *, carries: bool) -> tuple[Any, Any]:
    """Return the output for frames of (rows, steps, …), and the state after them."""
    assert config.sequences is not None
    if config.sequences.per_step:
        output = model(frames.flatten(0, 1))
        return output.unflatten(0, frames.shape[:2]) if isinstance(output, Tensor) else output, None
    frames = (frames.permute(config.sequences.axes) if config.sequences.axes else frames).contiguous()
    if not carries:
        return model(frames), None
    pair = model(frames, state=state)
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise InputError("The model's forward takes `state`, so it must return the pair (output, state).", "model")
    return pair


def pick(output: Any, field: str | int | None, key: str) -> Any:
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
