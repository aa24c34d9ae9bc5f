"""The config's `sequences` and `sampler` sections: recordings, the windows cut from them, and their order."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from parallel_trainer.config.effects import bits, location
from parallel_trainer.config.sections import Named, Section

Size = Annotated[int, Field(ge=1)]


class Recordings(Section):
    """May be written as its path alone."""

    path: str = location(description="A folder of frame folders, an LMDB database, or an HDF5 file of recordings.")
    labels: str | None = location(None, description="An HDF5 file with a dataset for each video. LMDB holds its own.")
    index: str | None = location(
        None, description="For LMDB: a copy without the images, which is scanned in its place."
    )

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class Sequences(Section):
    labels: str | None = location(None, description="An HDF5 file with a dataset for each video of `data.path`.")
    index: str | None = location(
        None, description="For LMDB: a copy without the images, which is scanned in its place."
    )
    label_count: Size | None = bits(None, description="For LMDB. Default: one more than the highest label id.")
    validation: Recordings | None = location(None, description="Videos to hold out, as the only fold.")
    catalogue: str | None = location(
        None, description="A YAML file of named sources, whose names `data.path` and `validation` may then give."
    )
    only_labels: list[Annotated[int, Field(ge=0)]] = bits(
        [], description="Keep the videos in which one of these label columns, from 0, occurs; and only these columns."
    )
    all_columns: bool = bits(False, description="With `only_labels`: keep the other label columns too.")
    every: Size = bits(1, description="Keep every r-th frame.")
    length: int = bits(1, ge=1, le=100_000, description="Frames in a window.")
    step: int = bits(1, description="From one frame of a window to the next; may be negative.")
    boundary: bool = bits(False, description="Train on windows that overhang too, repeating the last frame inside.")
    crop: Size | Annotated[list[Size], Field(min_length=2, max_length=2)] | None = bits(
        None, description="A side, or `[height, width]`: at random for each sequence, and central in evaluation."
    )
    flip: bool = bits(False, description="Mirror half of the training sequences.")
    colours: Literal["rgb", "bgr"] = bits("rgb", description="The order of channels that the model is given.")
    pixel_mean: list[float] | None = bits(None, description="Subtracted from each channel, in the order of `colours`.")
    axes: list[int] | None = bits(
        None, description="Permutes the input, which is (rows, time, …). `[0, 2, 1, 3, 4]` suits 3-D convolutions."
    )
    per_step: bool = bits(False, description="The model takes single frames, and is applied to each step.")
    loss: Literal["mean", "sum", "last"] = bits(
        "mean", description="Over time: the mean of everything, the sum of each step's mean, or the last step alone."
    )
    truncate: Size | None = bits(None, description="Steps after which the gradient is cut.")
    remember: Literal["both", "training", "evaluation", "neither"] = bits(
        "both", description="When a model's state is carried across a cut, or to a stream's next chunk."
    )
    reinitialise_every: Size | None = bits(None, description="R, forced on every recurrent layer that has one.")

    @field_validator("step")
    @classmethod
    def _check_step(cls, step: int) -> int:
        if not step:
            raise ValueError("a step of 0 would repeat one frame. Use 1, or -1 to go backwards.")
        return step

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.axes is not None and (self.axes[:1] != [0] or sorted(self.axes) != list(range(len(self.axes)))):
            raise ValueError("axes must list each axis once, beginning with 0, the rows.")
        if self.axes is not None and self.per_step:
            raise ValueError("axes has no effect with per_step, which gives the model single frames. Remove it.")
        if self.all_columns and not self.only_labels:
            raise ValueError("all_columns has no effect without only_labels. Remove it.")
        return self


_SAMPLERS_WITH = {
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
        for key, owners in _SAMPLERS_WITH.items():
            given = getattr(self, key) != Sampler.model_fields[key].default
            if given and self.name not in owners:
                raise ValueError(f"{key} has no effect on {self.name}. Remove it.")
            if not given and self.name in owners and key in ("memory_size", "windows"):
                raise ValueError(f"{self.name} needs {key}. Set sampler.{key}.")
        return self
