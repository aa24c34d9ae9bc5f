"""The config's `data` and `split` sections."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from parallel_trainer.config import built_in
from parallel_trainer.config.effects import bits, location, operation
from parallel_trainer.config.sections import Fraction, Part, Section

Task = Literal["classification", "multilabel", "regression"]
OutputKind = Literal["logits", "probabilities", "log_probabilities", "raw"]
Channels = Literal["first", "last", "none"]
InputType = Literal["float", "integer", "bool"]
SplitKind = Literal[
    "kfold", "stratified", "group", "stratified_group", "leave_one_group_out", "time_series", "holdout", "given"
]
Names = Annotated[list[str], Field(min_length=1)]

DEFAULT_INNER = 0.15


class Transform(Part):
    built_in: ClassVar[Mapping[str, str]] = built_in.TRANSFORMS


class Preprocess(Part):
    encoded: bool = bits(
        False,
        description="Give it text one-hot, and the median for a missing number. Default: if it needs that.",
    )


class TableFormat(Section):
    """How a table is written, for the rare file that is ambiguous."""

    name: str | None = location(None, description="The sheet of a workbook, or the table or group in an HDF5 file.")
    delimiter: str | None = location(None, min_length=1, max_length=1, description="Default: found in the file.")
    decimal: Literal[".", ","] | None = location(None, description="The decimal mark. Default: found in the file.")
    encoding: str | None = location(None, description="Default: Unicode or Windows-1252, as found.")
    header: bool | None = location(None, description="Whether a row names the columns. Without one they are 1, 2, …")
    skip: int | None = location(None, ge=0, description="Lines above the table. Default: those of a title.")
    missing: list[str | int | float] = location(
        [], description="Cells that mean no value, beside `NA`, `?` and the like."
    )

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, delimiter: str | None) -> str | None:
        if delimiter in ('"', "\n", "\r"):
            raise ValueError("a quote or a line break cannot part cells. Choose another character.")
        return delimiter


class Images(Section):
    size: Annotated[list[Annotated[int, Field(ge=1, le=16_384)]], Field(min_length=2, max_length=2)] | None = location(
        None, description="`[height, width]`, or one number. Default: the commonest, cut down to a side of 224."
    )
    mode: Literal["rgb", "gray", "float"] | None = location(
        None, description="`float` keeps the values of 16-bit and float images. Default: what the images need."
    )
    fit: Literal["stretch", "crop", "pad"] = location("stretch", description="For an image of other proportions.")
    folder: str | None = location(None, description="Where a table's image paths start, relative to the table.")

    @field_validator("size", mode="before")
    @classmethod
    def _square(cls, size: Any) -> Any:
        return [size, size] if type(size) is int else size


class Data(Section):
    path: str | Names | None = location(
        None,
        description="A file of arrays, a table or a folder of images, relative to the config; several files, as a "
        f"list or a pattern; or `{built_in.DIGITS}`.",
    )
    inputs: str | Names | Annotated[dict[str, str | Names], Field(min_length=1)] | None = location(
        None,
        description="An array or column; a list, whose arrays become `forward`'s arguments and whose columns one "
        "matrix; or a mapping from its keywords. Default: `x`, or every column that has no other role.",
    )
    exclude: list[str] = location([], description="Columns to leave out of the default inputs.")
    targets: str | list[str] | Annotated[dict[str, str], Field(min_length=1)] = location(
        "y",
        description="An array or column; a list, which becomes one matrix; a mapping, which becomes a dict; or `[]` "
        "for none.",
    )
    groups: str | None = location(
        None, description="An array or column of group labels. A group never lies on both sides of any split."
    )
    weights: str | None = location(None, description="An array or column of row weights, for the loss and the metrics.")
    id: str | None = location(
        None, description="An array or column that names the rows. It is copied to every file of predictions."
    )
    task: Task | None = bits(None, description="Default: inferred from the loss and the targets.")
    classes: list[int | float | str | bool] | None = bits(
        None, description="The labels, in the order of the model's outputs. Default: those found, sorted."
    )
    positive: int | float | str | bool | None = bits(
        None,
        description="Of two classes, the one that `f1`, `sensitivity` and their like score. Default: where the labels "
        "say it, as 1, `yes` or `malignant` do.",
    )
    encode_labels: bool = bits(
        True, description="`false` gives your loss and metrics the labels as they are, such as −1 and 1, not indices."
    )
    categorical: list[str] | dict[str, list[str]] = location(
        [], description="Columns that hold categories, or a mapping to their labels. Columns of text always do."
    )
    encode_categories: Literal["one_hot", "codes"] = bits(
        "one_hot", description="`codes` gives the model a second argument of integers for embeddings; 0 is unknown."
    )
    missing: Literal["median", "nan"] = bits(
        "median",
        description="What the model gets for a table's missing number. `nan` holds for the columns in which a training "
        "row lacks one.",
    )
    input_types: dict[str, InputType] = location(
        {},
        description="What the model is given, by array. Default: float, but signed and wide integers stay integers; or "
        "as the rehearsal finds.",
    )
    preprocess: Preprocess | None = bits(
        None, description="A scikit-learn transformer, or what gives one. It is fitted on each fold's training rows."
    )
    normalize: Literal["none", "standard"] = bits(
        "none", stack="any", description="`standard`: zero mean and unit variance, fitted on the fold's training rows."
    )
    normalize_targets: Literal["none", "standard"] = bits(
        "none",
        stack="any",
        description="The same for regression targets. Metrics and predictions stay in the data's units.",
    )
    permute_targets: int | None = bits(
        None,
        ge=0,
        description="A seed by which the targets are shuffled, respecting groups, to see what chance scores.",
    )
    channels: Channels | None = bits(
        None, description="The channel axis of inputs with three or more axes. Default: from their shape."
    )
    row_axis: int | dict[str, int] = location(0, description="The axis along which rows lie, or one for each array.")
    table: TableFormat = location(TableFormat())
    images: Images = location(Images())
    allow_pickle: bool = location(False, description="Read pickled objects, which can run any code. For trusted files.")
    preload: bool | None = location(
        None, description="`false` leaves inputs on disk and reads ahead. Default: load arrays of up to 256 MiB."
    )
    cache: bool | str = location(
        True, description="A folder for unpacked copies of large inputs, or `false` to keep none between runs."
    )
    dataset: Part | None = bits(None, stack="never", description="Gives a map-style `Dataset` of `(inputs, target)`.")
    validation: Part | None = bits(
        None, stack="never", description="Gives a second `Dataset`, to hold out as the only fold."
    )
    collate: Part | None = bits(None, description="Turns one shard's items into `(inputs, target)`.")
    transform: Transform | None = bits(None, description="`f(inputs, target)`, applied to training shards.")

    @field_validator("inputs", "exclude", "targets", "groups", "weights", "id", "categorical", mode="before")
    @classmethod
    def _numbers_as_names(cls, value: Any) -> Any:
        return _as_names(value)

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.inputs is not None and (both := set(self.exclude) & set(self.input_names)):
            raise ValueError(f'"{min(both)}" is in both inputs and exclude. Remove it from one.')
        if self.preprocess and (self.keywords or self.encode_categories == "codes"):
            raise ValueError(
                "preprocess gives the model one matrix. Remove encode_categories, or the inputs' keywords."
            )
        if self.dataset is None:
            if self.validation is not None:
                raise ValueError("validation goes with data.dataset. For rows in a file, see split.column.")
            if self.path is None:
                raise ValueError("there is no data. Set data.path to a file, or data.dataset to a Dataset.")
            return self
        unused = ("inputs", "exclude", "input_types", "normalize", "normalize_targets", "preload", "images")
        for key in (*unused, "encode_labels", "encode_categories", "preprocess", "permute_targets"):
            if getattr(self, key) != Data.model_fields[key].default:
                raise ValueError(f"{key} has no effect on a Dataset, which makes its own items. Remove it.")
        if isinstance(self.targets, dict):
            raise ValueError("a mapping of targets has no effect on a Dataset. Let its items hold a dict.")
        for key in ("groups", "weights", "id"):
            if getattr(self, key) is not None and self.path is None:
                raise ValueError(f"{key} names an array or column, so data.path must name the file that holds it.")
        return self

    @property
    def paths(self) -> list[str]:
        return _names(self.path or [])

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


def _as_names(value: Any) -> Any:
    """Let a column without a header be named by its bare number."""
    if isinstance(value, dict):
        return {_as_names(key): _as_names(item) for key, item in value.items()}
    return list(map(_as_names, value)) if isinstance(value, list) else str(value) if type(value) is int else value


def _names(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [name for item in items for name in _names(item)]


class Split(Section):
    kind: SplitKind | None = location(None, description="Default: follows from the targets and `data.groups`.")
    folds: int | None = location(None, ge=2, le=10_000, description="The number of folds. Default: 5.")
    stratify: Names | None = location(
        None,
        description="Columns or arrays, of labels or numbers, that each fold gets its share of, beside the targets.",
    )
    seed: int = location(0, ge=0, lt=2**32, description="Seeds the splits alone; it does not follow `seed`.")
    repeats: int = location(1, ge=1, le=1000, description="Times the split is drawn; fold numbers run on.")
    test: Fraction | str = location(
        0.0,
        description="A test set: a fraction of the rows, or a file with the same arrays. One without targets gives "
        "`submission.csv`.",
    )
    inner: Fraction | None = bits(
        None,
        description=f"The share of each fold's training rows that is set aside for scores to choose by. Default: "
        f"{DEFAULT_INNER} if they choose anything. With 0, the held-out rows choose, and the score is optimistic.",
    )
    bag: int | None = bits(
        None,
        ge=2,
        le=100,
        description="Make each fold the mean of so many models, each of which chooses its epoch on another part of the "
        "training rows.",
    )
    nested: int | None = location(
        None, ge=2, le=100, description="Folds within each fold that pick the trial (nested cross-validation)."
    )
    holdout: Annotated[float, Field(gt=0, lt=1)] | None = location(
        None, description="For `holdout`: the fraction held out. Default: 0.2."
    )
    gap: int = location(0, ge=0, description="For `time_series`: rows left out before each held-out block.")
    ordered: bool | None = location(
        None,
        description="For `given`: the rows are in order of time. Default: if several folds all hold out later rows.",
    )
    time: str | Literal[False] | None = location(
        None,
        description="For a split in time: the column or array that orders the rows, or `false` to take them as they "
        "stand. Default: as they stand, if the table's dates agree.",
    )
    group_duplicates: bool | None = location(
        None, description="Keep rows with equal inputs on one side. Default: if they are far more than chance gives."
    )
    allow_overlap: bool = operation(
        False, description="Score rows or groups that the model, or its warm start, was trained on, with a warning."
    )
    column: str | None = location(None, description="For `given`: the array or column with each row's fold.")
    path: str | None = location(None, description="For `given`: a file with `train_idx` and `test_idx`.")

    @field_validator("column", "time", mode="before")
    @classmethod
    def _number_as_name(cls, value: Any) -> Any:
        return _as_names(value)

    @field_validator("stratify", mode="before")
    @classmethod
    def _as_a_list(cls, value: Any) -> Any:
        return _as_names([value] if isinstance(value, str | int) else value)

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        kind = self.kind or self.implied_kind
        if kind == "given" and (self.column is None) == (self.path is None):
            raise ValueError("given folds come from split.column or from split.path. Set one of them.")
        if self.bag and self.inner not in (None, 1 / self.bag):
            raise ValueError("the members of a bag have their own inner rows. Remove split.inner, or split.bag.")
        ignored = {
            "folds": kind in ("leave_one_group_out", "holdout", "given"),
            "repeats": kind in ("leave_one_group_out", "time_series", "given"),
            "stratify": kind not in (None, "stratified", "stratified_group", "holdout"),
            "holdout": kind != "holdout",
            "gap": kind != "time_series",
            "ordered": kind != "given",
            "time": kind not in ("given", "time_series"),
            "column": kind != "given",
            "path": kind != "given",
        }
        for key, is_ignored in ignored.items():
            if is_ignored and getattr(self, key) != Split.model_fields[key].default:
                raise ValueError(f"{key} has no effect on a {kind or 'k-fold'} split. Remove it or change kind.")
        return self

    @property
    def is_in_time(self) -> bool:
        return bool(self.kind == "time_series" or self.ordered or self.time)

    @property
    def implied_kind(self) -> SplitKind | None:
        return "given" if self.column or self.path else "holdout" if self.holdout else None
