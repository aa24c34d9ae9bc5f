"""One trial's settings: every key with its type, default and description. docs/config.md is made from them."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from parallel_trainer.config import built_in
from parallel_trainer.config.conflicts import conflicts, is_used_by_fit
from parallel_trainer.config.data import Data, OutputKind, Split, Transform
from parallel_trainer.config.effects import bits, location, operation, scoring
from parallel_trainer.config.keys import flatten, with_settings
from parallel_trainer.config.optimization import (
    EarlyStopping,
    Init,
    LayerRule,
    Optimizer,
    Phase,
    Regime,
    Schedule,
    with_strategy,
)
from parallel_trainer.config.sections import Part, Section
from parallel_trainer.config.sequences import Sampler, Sequences
from parallel_trainer.support.text import listing

ANY_EPOCHS = 10**9
"""The `train.epochs` of a `fit`, which decides its own length."""

MODEL_OF_FIT = {"name": "<fit>", "returns": "probabilities"}
"""Takes the place of `model` beside a `fit`, and says what the stored outputs mean."""


class Fit(Part):
    returns: Literal["probabilities", "logits"] | None = bits(
        None, description="What a classifier's predictor gives. Default: probabilities; for a module, as is found."
    )


class Model(Part):
    built_in: ClassVar[Mapping[str, str]] = built_in.MODELS

    output: str | int | None = bits(None, description="The field or position of the output to use.")
    returns: OutputKind | None = bits(
        None,
        description="What a classifier's outputs are; `raw` if they are no class scores, as embeddings are not. "
        "Default: as the rehearsal finds, or else logits.",
    )
    class_axis: Literal[1, -1] | None = bits(
        None,
        description="Where outputs for tokens or pixels have their classes. Default: as the rehearsal finds, or 1.",
    )
    eval_mode: list[str] = bits([], description="Layers that stay in evaluation mode, as a frozen teacher should.")
    frozen: list[str] = bits([], description="Layers or parameters that are not trained; `*` is a wildcard.")
    frozen_statistics: bool | None = bits(
        None,
        description="Frozen normalisation layers keep their statistics. Default: those that the config freezes.",
    )
    init: Init | None = bits(None, stack="any", description="An initialiser for every layer. Default: the model's own.")
    tie: list[Annotated[list[str], Field(min_length=2)]] = bits(
        [], description="Lists of layers, or of parameters, that share the first one's weights."
    )
    dropout: float | None = bits(None, ge=0, lt=1, description="One rate, forced on every dropout layer.")
    lightning: bool = bits(False, stack="never", description="Train a LightningModule by its own steps and optimizer.")


class Loss(Part):
    built_in: ClassVar[Mapping[str, str]] = built_in.LOSSES

    whole_batch: bool = bits(
        False,
        description="Call it on the joined outputs of all shards. Default: if it gives a single number, couples rows, "
        "or is `cox`.",
    )
    targets: Literal["float", "like_output"] | None = bits(
        None,
        description="For your own binary loss: give it the targets as floats, or also in the output's shape. "
        "Default: as the rehearsal finds.",
    )
    max_rows: int | None = bits(
        None,
        ge=2,
        description="The most rows that a whole-batch loss sees at once in evaluation. Default: 8192; all for `cox`.",
    )


class Metric(Part):
    built_in: ClassVar[Mapping[str, str]] = built_in.METRICS

    label: str | None = scoring(None, description="The name in the results. Default: the callable's name.")
    better: Literal["higher", "lower"] | None = scoring(
        None, description="Needed for your own metric to choose an epoch or rank trials."
    )
    per_row: bool = scoring(False, description="Call your own metric on each shard, in the workers, and average.")
    weighted: bool = scoring(True, description="`false` lets this metric ignore `data.weights`.")

    @model_validator(mode="after")
    def _check_per_row(self) -> Self:
        if self.per_row and self.is_built_in and self.name not in built_in.PER_ROW_METRICS:
            raise ValueError(f"{self.name} is not a mean over rows. Remove per_row.")
        if self.is_built_in and not self.weighted:
            raise ValueError(f"{self.name} always takes data.weights. Remove weighted.")
        return self

    @property
    def is_per_row(self) -> bool:
        return self.per_row or self.name in built_in.PER_ROW_METRICS

    @property
    def title(self) -> str:
        return self.label or self.name.strip("<>").rpartition(":")[2]


class Train(Section):
    epochs: int = bits(20, ge=1, le=ANY_EPOCHS, stack="any", description="Passes over the training rows.")
    epoch_size: int | None = bits(
        None,
        ge=1,
        stack="never",
        description="Batches per epoch, from an endless stream. Default: one pass over the rows.",
    )
    batch_size: int = bits(64, ge=1, description="Rows per optimizer step. A last single row joins the batch before.")
    shard_size: int | None = bits(
        None, ge=1, description="Rows that one worker computes at a time. Default: by the model's work for a batch."
    )
    batch_norm: Literal["batch", "shard"] | None = bits(
        None,
        description="What BatchNorm normalises over. `shard` saves memory, and trains another model. Default: `batch`.",
    )
    batches_per_round: int = bits(1, ge=1, stack="never", description="Batches whose gradients share the same weights.")
    shuffle: bool = bits(True, stack="any", description="`false` takes the training rows in ascending order.")
    drop_last: bool = bits(False, stack="any", description="Leave out each epoch's last batch if it is short.")
    precision: Literal["float32", "float64", "bfloat16"] = bits(
        "float32", description="`bfloat16` is autocast over float32 weights."
    )
    channels_last: bool | None = bits(
        None, description="The faster layout for 2-D convolutions. Default: if the layers suit it."
    )
    ema: float | None = bits(
        None, gt=0, lt=1, stack="any", description="Report a moving average of the weights, with this decay."
    )
    metrics: bool = bits(
        False, stack="never", description="Log the metrics that are means over rows for the training pass too."
    )
    math_threads: int = bits(
        1,
        ge=1,
        le=1024,
        stack="never",
        description="Threads within each shard, on any machine. Another number gives other bits.",
    )
    portable: bool = bits(False, description="The same bits on any CPU and build of PyTorch, at a cost in speed.")
    strict: bool = operation(
        True, description="`false` trains code in which the rehearsal has found a fault, with a warning."
    )

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if (self.shard_size or 0) > self.batch_size:
            raise ValueError(
                f"shard_size is {self.shard_size}, but a batch has only {self.batch_size} rows. "
                f"Set train.shard_size to {self.batch_size} or less."
            )
        if self.batch_norm == "shard" and self.shard_size is None:
            raise ValueError("batch_norm is shard, so the size of a shard shapes the model. Set train.shard_size too.")
        return self


class Augment(Transform):
    times: int = bits(8, ge=1, le=1000, description="The transformed copies that count beside the row itself.")


class Evaluation(Section):
    shard_size: int = bits(256, ge=1, description="Rows per shard in evaluation, `test` and `predict`.")
    every: int = bits(1, ge=1, description="Epochs between evaluations. The reported model is always scored.")
    monitor: str = bits("loss", description="The value that picks the best epoch: `loss` or a metric.")
    report: Literal["last", "best"] = bits("last", description="The epoch whose model is the result.")
    rank_by: str | None = scoring(None, description="The value that ranks trials. Default: the first metric.")
    better: dict[str, Literal["higher", "lower"]] = bits(
        {}, description="Which way logged values improve, as in `{log/val_acc: higher}`, so that they can choose."
    )
    outputs: bool = bits(True, description="`false` keeps no outputs or targets. They are still fingerprinted.")
    augment: Augment | None = bits(
        None,
        description="Predict the mean output over transformed copies: their number, for `data.transform`; or another "
        "transform.",
    )
    max_shards: int | None = bits(
        None, ge=1, description="Caps the evaluations between epochs. The reported model is scored on every row."
    )


class WarmStart(Section):
    path: str = location(description="A safetensors file, a PyTorch state dict, or a run folder.")
    fold: Annotated[int, Field(ge=1)] | Literal["all"] | None = bits(
        None, description="For a run folder. Default: each fold starts from the fold of its own number."
    )
    trial: int | None = location(None, ge=1, description="For a run folder with several trials.")
    optimizer: bool = bits(False, description="For a run folder: take the optimizer's state too.")
    first_epoch: int = bits(1, ge=1, description="The epoch at which training and the schedule begin.")
    ignore: list[str] = bits([], description="Layers or keys that are not loaded; `*` is a wildcard.")


class Checkpoint(Section):
    every_seconds: float = operation(30.0, ge=0, description="Time between checkpoints; 0 saves every round.")
    snapshot_every: int | None = operation(None, ge=1, description="Epochs between numbered snapshots.")
    keep_last: int | None = operation(None, ge=1, description="How many snapshots to keep. Default: all.")
    frozen_once: bool = operation(
        False, description="Keep frozen weights once for the run, and not in each fold's files."
    )

    @model_validator(mode="after")
    def _check_snapshots(self) -> Self:
        if self.keep_last and not self.snapshot_every:
            raise ValueError("keep_last counts snapshots, so checkpoint.snapshot_every must be set too.")
        return self


class Workers(Section):
    timeout_seconds: float = operation(
        600.0, gt=0, le=1e6, description="How long a worker may spend on one shard before it is replaced."
    )


class Logging(Section):
    tensorboard: bool = operation(False, description="Write each fold's history for TensorBoard too.")
    every_steps: int | None = operation(
        None, ge=1, stack="never", description="Log the loss, the rate and the gradient's norm this often."
    )


class Config(Section):
    """One trial's settings."""

    seed: int = bits(1, ge=0, stack="any", description="Seeds initial weights, shuffles, dropout and transforms.")
    data: Data = bits()
    model: Model = bits()
    fit: Fit | None = bits(
        None,
        stack="never",
        description="Your own `f(fold)`, or a scikit-learn estimator, in place of `model`, `loss` and `optimizer`.",
    )
    loss: Loss | None = bits(None, description="Default: inferred from the targets.")
    metrics: list[Metric] | None = scoring(None, description="Default: `accuracy`, or `rmse` for regression.")
    split: Split = bits(Split(), stack="any")
    train: Train = bits(Train())
    evaluation: Evaluation = bits(Evaluation(), stack="any")
    sequences: Sequences | None = bits(None, stack="never")
    sampler: Sampler | None = bits(None, stack="never")
    strategy: int | None = bits(
        None, ge=1, le=3, stack="any", description="Sets `optimizer`, `schedule` and the regimes at once."
    )
    early_stopping: EarlyStopping | None = bits(None, stack="any")
    optimizer: Optimizer = bits(Optimizer(), stack="any")
    phases: list[Phase] = bits(
        [], stack="never", description="Run in order on each batch, in place of `loss` and `optimizer`."
    )
    schedule: Schedule | None = bits(None, stack="any")
    layers: list[LayerRule] = bits(
        [], stack="any", description="Rules for single layers. A later rule overrides an earlier one."
    )
    warm_start: WarmStart | None = bits(None, stack="any")
    checkpoint: Checkpoint = operation(Checkpoint())
    workers: Workers = operation(Workers())
    logging: Logging = operation(Logging())
    callbacks: list[Part] = operation([], description="`f(event)` or `f(event, model)`, after each epoch and fold.")

    @model_validator(mode="before")
    @classmethod
    def _expand_strategy(cls, document: Any) -> Any:
        return with_strategy(document)

    @model_validator(mode="before")
    @classmethod
    def _expand_augment(cls, document: Any) -> Any:
        """A number stands for so many copies by the transform of training."""
        evaluation, data = (document.get(key) if isinstance(document, dict) else None for key in ("evaluation", "data"))
        if not (isinstance(evaluation, dict) and isinstance(data, dict) and type(evaluation.get("augment")) is int):
            return document
        times, transform = evaluation["augment"], data.get("transform")
        if times and not transform:
            raise ValueError("evaluation.augment is a number, but there is no data.transform. Set that, or name one.")
        part = transform if isinstance(transform, dict) else {"name": transform}
        return document | {"evaluation": evaluation | {"augment": part | {"times": times} if times else None}}

    @model_validator(mode="before")
    @classmethod
    def _fill_in_for_fit(cls, document: Any) -> Any:
        if not isinstance(document, dict) or document.get("fit") is None:
            return document
        train = document.get("train", {})
        train = {"epochs": ANY_EPOCHS, **train} if isinstance(train, dict) else train
        return {"model": MODEL_OF_FIT, **document, "train": train}

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        if found := self._unused_beside_fit() or list(conflicts(self)):
            raise ValueError(" Also, ".join(found))
        return self

    def _unused_beside_fit(self) -> list[str]:
        if self.fit is None:
            return []
        given = self.model_dump(exclude_defaults=True)
        unused = [key for key in flatten(given) if not is_used_by_fit(key) and not key.startswith("model.")]
        unused = [key for key in unused if key != "train.epochs"]
        unused += ["model"] * (given["model"] != MODEL_OF_FIT) + ["train.epochs"] * (self.train.epochs != ANY_EPOCHS)
        if not unused:
            return []
        return [
            f"{listing(sorted(unused))} {'have' if len(unused) > 1 else 'has'} no effect beside fit, which does its "
            "own training. Remove that, or hand it to your function under fit.args."
        ]

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """Return a checked copy, in which these dotted keys have these values. Keys that were not given stay so."""
        return Config.model_validate(with_settings(self.model_dump(exclude_unset=True), values))

    @property
    def is_endless(self) -> bool:
        """Whether batches come from a stream that keeps its place between epochs."""
        return bool(self.sampler or self.sequences or self.train.epoch_size)

    @property
    def is_streaming(self) -> bool:
        """Whether each batch slot follows one video, and carries the model's state along it."""
        return self.sampler is not None and self.sampler.name == "sequential"

    @property
    def joins_shards(self) -> bool:
        """Whether the loss sees the whole batch."""
        return self.loss is not None and (self.loss.whole_batch or self.loss.name == "cox")

    @property
    def has_own_steps(self) -> bool:
        """Whether the user's code calls the model, and so takes the place of `loss`."""
        return bool(self.phases) or self.model.lightning

    @property
    def has_built_in_loss(self) -> bool:
        return self.loss.is_built_in and self.loss.name != "model" if self.loss else not self.has_own_steps

    @property
    def depends_on_length(self) -> bool:
        """Whether the first epochs may be others if there are more. A LightningModule can ask for their number.

        A bag counts as such, since its members end at different epochs.
        """
        return self.model.lightning or bool(self.fit or self.split.bag or (self.schedule and self.schedule.uses_total))

    @property
    def chooses_epoch(self) -> bool:
        """Whether scores on rows outside the training set pick the epoch that is reported."""
        return self.evaluation.report == "best" or self.early_stopping is not None

    @property
    def regimes(self) -> list[Regime]:
        return self.early_stopping.regimes if self.early_stopping else []

    def parts(self) -> Iterator[tuple[str, Part]]:
        """Yield the parts that shape the result, each with its key."""
        named: dict[str, Part | None] = {
            "model": None if self.fit else self.model,
            "fit": self.fit,
            "loss": self.loss,
            "data.dataset": self.data.dataset,
            "data.validation": self.data.validation,
            "data.collate": self.data.collate,
            "data.transform": self.data.transform,
            "data.preprocess": self.data.preprocess,
            "evaluation.augment": self.evaluation.augment,
            "optimizer": self.optimizer.part,
            "schedule": self.schedule.part if self.schedule else None,
            "optimizer.constraint": self.optimizer.constraint,
            **{f"metrics.{index}": metric for index, metric in enumerate(self.metrics or [])},
            **{f"layers.{i}.optimizer": rule.optimizer.part for i, rule in enumerate(self.layers) if rule.optimizer},
        }
        for index, phase in enumerate(self.phases):
            own = {"loss": phase.loss, "optimizer": phase.optimizer.part}
            own["optimizer.constraint"] = phase.optimizer.constraint
            named |= {f"phases.{index}.{key}": part for key, part in own.items()}
        return ((key, part) for key, part in named.items() if part is not None)

    def metric_of(self, name: str) -> str | None:
        """Return the title of the metric that gives a value, such as "dice" for "dice/2". None for the loss."""
        return next((metric.title for metric in self.metrics or [] if f"{name}/".startswith(f"{metric.title}/")), None)

    def higher_is_better(self, name: str) -> bool | None:
        """Tell which way a loss or metric improves; None if the config does not say."""
        if name.partition("/")[0] == "loss":
            return False
        if name in self.evaluation.better:
            return self.evaluation.better[name] == "higher"
        for metric in self.metrics or []:
            if name == metric.title or name.startswith(metric.title + "/"):
                if metric.better:
                    return metric.better == "higher"
                return metric.name not in built_in.LOWER_IS_BETTER if metric.is_built_in else None
        return None
