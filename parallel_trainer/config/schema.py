"""Every config key, with its type, default and description. docs/config.md is made from this file."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from parallel_trainer.config import built_in
from parallel_trainer.config.sections import Named, Part, Section
from parallel_trainer.errors import suggest

Task = Literal["classification", "multilabel", "regression"]
Channels = Literal["first", "last", "none"]
SplitKind = Literal[
    "kfold", "stratified", "group", "stratified_group", "leave_one_group_out", "time_series", "holdout", "given"
]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Data(Section):
    path: str | None = Field(None, description=f"An HDF5 or NPZ file, relative to the config, or `{built_in.DIGITS}`.")
    inputs: str | Annotated[list[str], Field(min_length=1)] | None = Field(
        None, description="The input array, or a list that becomes `forward`'s arguments. Default: `x`."
    )
    targets: str = Field("y", description="The array of targets.")
    groups: str | None = Field(
        None, description="An array of group labels. A group never lies on both sides of any split."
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
        for key in ("inputs", "input_types", "normalize", "preload", "classes"):
            if getattr(self, key) != Data.model_fields[key].default:
                raise ValueError(f"{key} has no effect on a Dataset, which makes its own items. Remove it.")
        if self.groups is not None and self.path is None:
            raise ValueError("groups names an array, so data.path must name the file that holds it.")
        return self

    @property
    def input_names(self) -> list[str]:
        return self.inputs if isinstance(self.inputs, list) else [self.inputs or "x"]


class Model(Part):
    built_in: ClassVar[Mapping[str, str]] = built_in.MODELS

    output: str | int | None = Field(None, description="The field or position of the output to use.")
    frozen: list[str] = Field([], description="Layers or parameters that are not trained; `*` is a wildcard.")


class Loss(Part):
    built_in: ClassVar[Mapping[str, str]] = built_in.LOSSES


class Metric(Part):
    built_in: ClassVar[Mapping[str, str]] = built_in.METRICS

    label: str | None = Field(None, description="The name in the results. Default: the callable's name.")
    better: Literal["higher", "lower"] | None = Field(
        None, description="Needed for your own metric to choose an epoch or rank trials."
    )

    @property
    def title(self) -> str:
        return self.label or self.name.strip("<>").rpartition(":")[2]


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


class Train(Section):
    epochs: int = Field(20, ge=1, description="Passes over the training rows.")
    batch_size: int = Field(64, ge=1, description="Rows per optimizer step.")
    shard_size: int | None = Field(
        None, ge=1, description="Rows that one worker computes at a time. Default: `batch_size`."
    )
    batches_per_round: int = Field(1, ge=1, description="Batches whose gradients share the same weights.")
    shuffle: bool = Field(True, description="`false` takes the training rows in ascending order.")
    drop_last: bool = Field(False, description="Leave out each epoch's last batch if it is short.")
    precision: Literal["float32", "float64", "bfloat16"] = Field(
        "float32", description="`bfloat16` is autocast over float32 weights."
    )

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if (self.shard_size or 0) > self.batch_size:
            raise ValueError(
                f"shard_size is {self.shard_size}, but a batch has only {self.batch_size} rows. "
                f"Set train.shard_size to {self.batch_size} or less."
            )
        return self


class Evaluation(Section):
    shard_size: int = Field(256, ge=1, description="Rows per shard in evaluation, `test` and `predict`.")
    every: int = Field(1, ge=1, description="Epochs between evaluations. The reported model is always scored.")
    monitor: str = Field("loss", description="The figure that picks the best epoch: `loss` or a metric.")
    report: Literal["last", "best"] = Field("last", description="The epoch whose model is the result.")
    rank_by: str | None = Field(None, description="The figure that ranks trials. Default: the first metric.")


class EarlyStopping(Section):
    patience: int = Field(5, ge=1, description="Epochs without a new best before the fold stops.")
    min_delta: float = Field(0.0, ge=0, description="How much better a new best must be.")


class Optimizer(Named):
    name: str = Field("adamw", description="`sgd`, `adam`, `adamw` or `adadelta`, with PyTorch's defaults.")
    lr: float | None = Field(None, ge=0, description="The learning rate.")
    weight_decay: float | None = Field(None, ge=0, description="Decoupled for `adamw`, L2 for the others.")
    momentum: float | None = Field(None, ge=0, description="For `sgd`.")
    dampening: float | None = Field(None, ge=0, description="For `sgd`.")
    nesterov: bool | None = Field(None, description="For `sgd`.")
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] | None = Field(
        None, description="For `adam` and `adamw`."
    )
    amsgrad: bool | None = Field(None, description="For `adam` and `adamw`.")
    eps: float | None = Field(None, gt=0, description="For `adam`, `adamw` and `adadelta`.")
    rho: float | None = Field(None, ge=0, le=1, description="For `adadelta`.")
    clip_value: float | None = Field(None, gt=0, description="Clamps each element of a batch's gradient.")
    clip_norm: float | None = Field(None, gt=0, description="Caps the gradient's norm, after `clip_value`.")
    constraint: Part | None = Field(None, description="`f(model)`, run after each step.")

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in built_in.OPTIMIZERS:
            raise ValueError(f'"{name}" is not an optimizer. {suggest(name, built_in.OPTIMIZERS)}')
        return name

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        for owner, settings in built_in.OPTIMIZERS.items():
            for key in settings:
                if getattr(self, key) is not None and key not in built_in.OPTIMIZERS[self.name]:
                    raise ValueError(f"{self.name} has no {key}. Remove it, or set optimizer.name to {owner}.")
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov needs a momentum above 0 and no dampening.")
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """This optimizer's own settings, with defaults filled in."""
        given = self.model_dump(exclude_none=True)
        return {key: given.get(key, default) for key, default in built_in.OPTIMIZERS[self.name].items()}


class Schedule(Named):
    name: Literal["fixed", "cosine", "linear"] = Field(
        description="`cosine` and `linear` fall from `optimizer.lr` to 0 over the run, step by step."
    )
    warmup: Fraction = Field(0.0, description="The fraction of all steps over which the rate first rises.")

    @property
    def uses_total(self) -> bool:
        return self.name != "fixed" or self.warmup > 0


class WarmStart(Section):
    path: str = Field(description="A safetensors file, a PyTorch state dict, or a run folder.")
    fold: Annotated[int, Field(ge=1)] | Literal["all"] | None = Field(
        None, description="For a run folder. Default: each fold starts from the fold of its own number."
    )
    trial: int | None = Field(None, ge=1, description="For a run folder with several trials.")
    optimizer: bool = Field(False, description="For a run folder: take the optimizer's state too.")
    first_epoch: int = Field(1, ge=1, description="The epoch at which training and the schedule begin.")
    ignore: list[str] = Field([], description="Layers or keys that are not loaded; `*` is a wildcard.")


class Checkpoint(Section):
    every_seconds: float = Field(30.0, ge=0, description="Time between checkpoints; 0 saves every round.")
    snapshot_every: int | None = Field(None, ge=1, description="Epochs between numbered snapshots.")
    keep_last: int | None = Field(None, ge=1, description="How many snapshots to keep. Default: all.")

    @model_validator(mode="after")
    def _check_snapshots(self) -> Self:
        if self.keep_last and not self.snapshot_every:
            raise ValueError("keep_last counts snapshots, so checkpoint.snapshot_every must be set too.")
        return self


class Workers(Section):
    timeout_seconds: float = Field(
        600.0, gt=0, le=1e6, description="How long a worker may spend on one shard before it is replaced."
    )


class Logging(Section):
    tensorboard: bool = Field(False, description="Write each fold's history for TensorBoard too.")


class Config(Section):
    """One trial's settings."""

    seed: int = Field(1, ge=0, description="Seeds initial weights, shuffles, dropout and transforms.")
    data: Data
    model: Model
    loss: Loss | None = Field(None, description="Default: inferred from the targets.")
    metrics: list[Metric] | None = Field(None, description="Default: `accuracy`, or `rmse` for regression.")
    split: Split = Split()
    train: Train = Train()
    evaluation: Evaluation = Evaluation()
    early_stopping: EarlyStopping | None = None
    optimizer: Optimizer = Optimizer()
    schedule: Schedule | None = None
    warm_start: WarmStart | None = None
    checkpoint: Checkpoint = Checkpoint()
    workers: Workers = Workers()
    logging: Logging = Logging()
    callbacks: list[Part] = Field([], description="`f(event)`, called after each epoch and fold.")

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        titles = ["loss", *(metric.title for metric in self.metrics or [])]
        if repeated := [title for title in titles if titles.count(title) > 1]:
            raise ValueError(f'two figures are called "{repeated[0]}". Give the metric a label of its own.')
        if self.warm_start and self.warm_start.first_epoch > self.train.epochs:
            raise ValueError("warm_start.first_epoch lies past train.epochs. Raise train.epochs.")
        return self

    @property
    def chooses_epoch(self) -> bool:
        """Whether scores on rows outside the training set decide which model is reported."""
        return self.evaluation.report == "best" or self.early_stopping is not None

    def parts(self) -> Iterator[tuple[str, Part]]:
        """Yield the parts that shape the result, each with its key."""
        named: dict[str, Part | None] = {
            "model": self.model,
            "loss": self.loss,
            "data.dataset": self.data.dataset,
            "data.collate": self.data.collate,
            "data.transform": self.data.transform,
            "optimizer.constraint": self.optimizer.constraint,
            **{f"metrics.{index}": metric for index, metric in enumerate(self.metrics or [])},
        }
        return ((key, part) for key, part in named.items() if part is not None)

    def higher_is_better(self, figure: str) -> bool | None:
        """Tell which way a loss or metric improves; None if the config does not say."""
        if figure.partition("/")[0] == "loss":
            return False
        for metric in self.metrics or []:
            if figure == metric.title or figure.startswith(metric.title + "/"):
                if metric.better:
                    return metric.better == "higher"
                return metric.name not in built_in.LOWER_IS_BETTER if metric.is_built_in else None
        return None
