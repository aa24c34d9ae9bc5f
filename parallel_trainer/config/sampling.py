"""The config's `sampler` section: which rows, or windows, make each batch of an endless stream."""

from typing import Literal, Self

from pydantic import model_validator

from parallel_trainer.config.effects import bits
from parallel_trainer.config.sections import Named

_OWNERS = {
    "replacement": ("permuted",),
    "background_weight": ("balanced",),
    "stride": ("sequential_batch", "replay_memory", "adaptive_memory"),
    "at_end": ("sequential_batch",),
    "memory_size": ("replay_memory", "adaptive_memory"),
    "windows": ("uniformly_spaced",),
}


class Sampler(Named):
    name: Literal[
        "permuted", "balanced", "sequential", "sequential_batch", "replay_memory", "adaptive_memory", "uniformly_spaced"
    ] = bits(description="`permuted` and `balanced` serve any data; the others need `sequences`.")
    replacement: bool = bits(False, description="For `permuted`: draw each row independently.")
    background_weight: float = bits(
        0.0, ge=0, description="For `balanced`: how often a row with no label is drawn, against 1 for each class."
    )
    stride: int | None = bits(
        None, ge=1, description="For `sequential_batch` and the memories: frames between windows. Default: their span."
    )
    at_end: Literal["next", "pad"] = bits(
        "next", description="For `sequential_batch`: fill a batch from the next video, or pad it."
    )
    memory_size: int | None = bits(None, ge=1, description="For the memories: the windows kept.")
    windows: int | None = bits(None, ge=1, description="For `uniformly_spaced`: windows per video.")

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        for key, owners in _OWNERS.items():
            given = getattr(self, key) != Sampler.model_fields[key].default
            if given and self.name not in owners:
                raise ValueError(f"{key} has no effect on {self.name}. Remove it.")
            if not given and self.name in owners and key in ("memory_size", "windows"):
                raise ValueError(f"{self.name} needs {key}. Set sampler.{key}.")
        return self
