"""The config's `data` and `split` sections."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from parallel_trainer.config import built_in
from parallel_trainer.config.sections import Fraction, Part, Section

Task = Literal["classification", "multilabel", "regression"]
Channels = Literal["first", "last", "none"]
SplitKind = Literal[
    "kfold", "stratified", "group", "stratified_group", "leave_one_group_out", "time_series", "holdout", "given"
]
Names = Annotated[list[str], Field(min_length=1)]


class Data(Section):
    outside_the_experiment: ClassVar[set[str]] = {
        *("path", "inputs", "targets", "groups", "weights", "id", "input_types", "preload"),
    }
    """Keys that say where things lie, what they are called or how they are read. The data counts by its values."""

    path: str | None = Field(None, description=f"An HDF5 or NPZ file, relative to the config, or `{built_in.DIGITS}`.")
    inputs: str | Names | Annotated[dict[str, str], Field(min_length=1)] | None = Field(
        None,
        description="An array; a list, which becomes `forward`'s arguments; or a mapping from its keywords. "
        "Default: `x`.",
    )
    targets: str | Names | Annotated[dict[str, str], Field(min_length=1)] = Field(
        "y", description="An array or column; a list, which becomes one matrix; or a mapping, which becomes a dict."
    )
    groups: str | None = Field(
        None, description="An array or column of group labels. A group never lies on both sides of any split."
    )
    weights: str | None = Field(None, description="An array or column of row weights, for the loss and the metrics.")
    id: str | None = Field(
        None, description="An array or column that names the rows. It is copied to every file of predictions."
    )
    task: Task | None = Field(None, description="Default: inferred from the loss and the targets.")
    classes: list[int | float | str | bool] | None = Field(
        None, description="The labels, in the order of the model's outputs. Default: those found, sorted."
    )
    input_types: dict[str, Literal["float", "integer"]] = Field(
        {}, description="What the model is given, by array. Default: signed and wide integers stay integers."
    )
    normalize: Literal["none", "standard"] = Field(
        "none", description="`standard`: zero mean and unit variance, fitted on the fold's training rows."
    )
    normalize_targets: Literal["none", "standard"] = Field(
        "none", description="The same for regression targets. Metrics and predictions stay in the data's units."
    )
    channels: Channels | None = Field(
        None, description="The channel axis of inputs with three or more axes. Default: from their shape."
    )
    preload: bool | None = Field(
        None, description="`false` leaves HDF5 inputs on disk and reads ahead. Default: load up to 2 GiB."
    )
    dataset: Part | None = Field(None, description="Gives a map-style `Dataset` of `(inputs, target)`.")
    collate: Part | None = Field(None, description="Turns one shard's items into `(inputs, target)`.")
    transform: Part | None = Field(None, description="`f(inputs, target)`, applied to training shards.")

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.dataset is None:
            if self.path is None:
                raise ValueError("there is no data. Set data.path to a file, or data.dataset to a Dataset.")
            return self
        for key in ("inputs", "input_types", "normalize", "normalize_targets", "preload", "classes"):
            if getattr(self, key) != Data.model_fields[key].default:
                raise ValueError(f"{key} has no effect on a Dataset, which makes its own items. Remove it.")
        if isinstance(self.targets, dict):
            raise ValueError("a mapping of targets has no effect on a Dataset. Let its items hold a dict.")
        for key in ("groups", "weights", "id"):
            if getattr(self, key) is not None and self.path is None:
                raise ValueError(f"{key} names an array or column, so data.path must name the file that holds it.")
        return self

    @property
    def input_names(self) -> list[str]:
        return _names(self.inputs or "x")

    @property
    def target_names(self) -> list[str]:
        return _names(self.targets)

    @property
    def keywords(self) -> list[str] | None:
        """The keywords under which `forward` gets its inputs; None if it gets them by position."""
        return list(self.inputs) if isinstance(self.inputs, dict) else None


def _names(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    return [name for item in (value.values() if isinstance(value, dict) else value) for name in _names(item)]


class Split(Section):
    kind: SplitKind | None = Field(None, description="Default: follows from the targets and `data.groups`.")
    folds: int | None = Field(None, ge=2, le=10_000, description="The number of folds. Default: 5.")
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the splits alone; it does not follow `seed`.")
    repeats: int = Field(1, ge=1, le=1000, description="Times the split is drawn; fold numbers run on.")
    test: Fraction | str = Field(0.0, description="A test set: a fraction of the rows, or a file with the same arrays.")
    inner: Fraction = Field(0.0, description="The fraction of each fold's training rows that picks the epoch.")
    nested: int | None = Field(
        None, ge=2, le=100, description="Folds within each fold that pick the trial (nested cross-validation)."
    )
    holdout: Annotated[float, Field(gt=0, lt=1)] | None = Field(
        None, description="For `holdout`: the fraction held out. Default: 0.2."
    )
    gap: int = Field(0, ge=0, description="For `time_series`: rows left out before each held-out block.")
    column: str | None = Field(None, description="For `given`: the array with each row's fold.")
    path: str | None = Field(None, description="For `given`: a file with `train_idx` and `test_idx`.")

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        kind = self.kind or self.implied_kind
        if kind == "given" and (self.column is None) == (self.path is None):
            raise ValueError("given folds come from split.column or from split.path. Set one of them.")
        ignored = {
            "folds": kind in ("leave_one_group_out", "holdout", "given"),
            "repeats": kind in ("leave_one_group_out", "time_series", "given"),
            "holdout": kind != "holdout",
            "gap": kind != "time_series",
            "column": kind != "given",
            "path": kind != "given",
        }
        for key, is_ignored in ignored.items():
            if is_ignored and getattr(self, key) != Split.model_fields[key].default:
                raise ValueError(f"{key} has no effect on a {kind or 'k-fold'} split. Remove it or change kind.")
        return self

    @property
    def implied_kind(self) -> SplitKind | None:
        return "given" if self.column or self.path else "holdout" if self.holdout else None
