"""One trial's settings: every key with its type, default and description. docs/config.md is made from them."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from parallel_trainer.config import built_in
from parallel_trainer.config.conflicts import conflicts
from parallel_trainer.config.data import Data, OutputKind, Split
from parallel_trainer.config.optimization import EarlyStopping, Init, LayerRule, Optimizer
from parallel_trainer.config.sampling import Sampler
from parallel_trainer.config.schedule import Schedule
from parallel_trainer.config.sections import Part, Section
from parallel_trainer.config.sequences import Sequences
from parallel_trainer.config.strategies import with_strategy


class Model(Part):
    built_in: ClassVar[Mapping[str, str]] = built_in.MODELS

    output: str | int | None = Field(None, description="The field or position of the output to use.")
    inferred: ClassVar[tuple[str, ...]] = ("returns", "class_axis")
    """Keys that the rehearsal fills in."""

    returns: OutputKind | None = Field(
        None, description="What a classifier's outputs are. Default: as the rehearsal finds, or else logits."
    )
    class_axis: Literal[1, -1] | None = Field(
        None,
        description="Where outputs for tokens or pixels have their classes. Default: as the rehearsal finds, or 1.",
    )
    eval_mode: list[str] = Field([], description="Layers that stay in evaluation mode, as a frozen teacher should.")
    frozen: list[str] = Field([], description="Layers or parameters that are not trained; `*` is a wildcard.")
    init: Init | None = Field(None, description="An initialiser for every layer. Default: the model's own.")
    tie: list[Annotated[list[str], Field(min_length=2)]] = Field(
        [], description="Lists of layers, or of parameters, that share the first one's weights."
    )
    dropout: float | None = Field(None, ge=0, lt=1, description="One rate, forced on every dropout layer.")


class Loss(Part):
    built_in: ClassVar[Mapping[str, str]] = built_in.LOSSES


class Metric(Part):
    built_in: ClassVar[Mapping[str, str]] = built_in.METRICS

    label: str | None = Field(None, description="The name in the results. Default: the callable's name.")
    better: Literal["higher", "lower"] | None = Field(
        None, description="Needed for your own metric to choose an epoch or rank trials."
    )
    per_row: bool = Field(False, description="Call your own metric on each shard, in the workers, and average.")

    @model_validator(mode="after")
    def _check_per_row(self) -> Self:
        if self.per_row and self.is_built_in and self.name not in built_in.PER_ROW_METRICS:
            raise ValueError(f"{self.name} is not a mean over rows. Remove per_row.")
        return self

    @property
    def is_per_row(self) -> bool:
        return self.per_row or self.name in built_in.PER_ROW_METRICS

    @property
    def title(self) -> str:
        return self.label or self.name.strip("<>").rpartition(":")[2]


class Train(Section):
    epochs: int = Field(20, ge=1, le=10**9, description="Passes over the training rows.")
    epoch_size: int | None = Field(
        None, ge=1, description="Batches per epoch, from an endless stream. Default: one pass over the rows."
    )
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
    channels_last: bool | None = Field(
        None, description="The faster layout for 2-D convolutions. Default: if the model runs with it."
    )
    ema: float | None = Field(None, gt=0, lt=1, description="Report a moving average of the weights, with this decay.")
    metrics: bool = Field(False, description="Log the metrics that are means over rows for the training pass too.")
    math_threads: int = Field(
        1, ge=1, le=1024, description="Threads within each shard, on any machine. Another number gives other bits."
    )
    portable: bool = Field(False, description="The same bits on any x86-64 CPU with AVX2, at a cost in speed.")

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
    outputs: bool = Field(True, description="`false` keeps no outputs or targets. They are still fingerprinted.")
    max_shards: int | None = Field(
        None, ge=1, description="Caps the evaluations between epochs. The reported model is scored on every row."
    )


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
    sequences: Sequences | None = None
    sampler: Sampler | None = None
    strategy: int | None = Field(None, ge=1, le=3, description="Sets `optimizer`, `schedule` and the regimes at once.")
    early_stopping: EarlyStopping | None = None
    optimizer: Optimizer = Optimizer()
    schedule: Schedule | None = None
    layers: list[LayerRule] = Field([], description="Rules for single layers. A later rule overrides an earlier one.")
    warm_start: WarmStart | None = None
    checkpoint: Checkpoint = Checkpoint()
    workers: Workers = Workers()
    logging: Logging = Logging()
    callbacks: list[Part] = Field([], description="`f(event)`, called after each epoch and fold.")

    @model_validator(mode="before")
    @classmethod
    def _expand_strategy(cls, document: Any) -> Any:
        return with_strategy(document)

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        if found := list(conflicts(self)):
            raise ValueError(" Also, ".join(found))
        return self

    @property
    def is_endless(self) -> bool:
        """Whether batches come from a stream that keeps its place between epochs."""
        return bool(self.sampler or self.sequences or self.train.epoch_size)

    @property
    def is_streaming(self) -> bool:
        """Whether each batch slot follows one video, and carries the model's state along it."""
        return self.sampler is not None and self.sampler.name == "sequential"

    @property
    def chooses_epoch(self) -> bool:
        """Whether scores on rows outside the training set pick the epoch that is reported."""
        return self.evaluation.report == "best" or self.early_stopping is not None

    def parts(self) -> Iterator[tuple[str, Part]]:
        """Yield the parts that shape the result, each with its key."""
        named: dict[str, Part | None] = {
            "model": self.model,
            "loss": self.loss,
            "data.dataset": self.data.dataset,
            "data.collate": self.data.collate,
            "data.transform": self.data.transform,
            "optimizer": self.optimizer.part,
            "schedule": self.schedule.part if self.schedule else None,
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
