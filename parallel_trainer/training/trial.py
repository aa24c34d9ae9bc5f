"""A trial: one config with every default filled in, its data loaded and its parts found."""

import copy
import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from parallel_trainer.config.built_in import FROM_SCIKIT_LEARN, LOGGED, REGRESSION_METRICS, TASK_FREE_METRICS
from parallel_trainer.config.optimization import Optimizer
from parallel_trainer.config.schema import Config, Loss, Metric
from parallel_trainer.config.sections import Part
from parallel_trainer.data.loading import resolve_data
from parallel_trainer.data.source import Source
from parallel_trainer.data.targets import Targets
from parallel_trainer.errors import InputError
from parallel_trainer.objectives.conventions import module_of, outputs_first
from parallel_trainer.objectives.losses import FromModel
from parallel_trainer.optim.closures import closure_use, requires_closure
from parallel_trainer.parts.loader import PartLoader, check_arguments, takes
from parallel_trainer.text import counted, listing, suggest
from parallel_trainer.training.protocol import Subset

Function = Callable[..., Any]


class OptimizerCode(NamedTuple):
    """What an `optimizer` section names."""

    torch_class: Any  # if it is named by its path
    constraint: Function | None


@dataclass(frozen=True)
class Scoring:
    """All that it takes to score outputs."""

    config: Config
    targets: Targets
    metrics: list[tuple[Metric, Function]]

    @functools.cached_property
    def positive(self) -> int:
        """Of two classes, the index of the one that the metrics score."""
        label = self.config.data.positive
        return 1 if label is None else _index_of(label, self.targets.classes or ())


@dataclass(frozen=True)
class Trial:
    number: int
    config: Config
    source: Source
    test_source: Source | None
    factory: Function | nn.Module
    losses: list[Any]  # of each phase, or the only one: a function or `FromModel`. A LightningModule has none
    metrics: list[tuple[Metric, Function]]
    transform: Function | None
    optimizers: list[OptimizerCode]  # of each phase, or the only one
    layer_optimizers: dict[int, Any]  # by the number of the rule: the class, if it is named by its path
    scheduler: Any
    new_loss: Callable[[], Any] | None = None  # if the loss has parameters, since each model then needs its own

    @property
    def loss(self) -> Any:
        return self.losses[0] if self.losses else None

    @property
    def may_give_embeddings(self) -> bool:
        """Whether the way of training is one in which outputs are often no class scores."""
        return bool(self.config.joins_shards or self.config.phases or self.new_loss)

    @property
    def runs_code_on_weights(self) -> bool:
        """Whether an optimizer or a constraint is the user's own."""
        return self.config.model.lightning or any(map(any, self.optimizers)) or any(self.layer_optimizers.values())

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.config.train.precision == "float64" else torch.float32

    def source_of(self, subset: int) -> Source:
        return self.test_source if subset == Subset.TEST and self.test_source else self.source

    def check_data(self) -> None:
        for source in filter(None, (self.source, self.test_source)):
            source.check_unchanged()

    def row_weights(self, subset: int, rows: np.ndarray) -> np.ndarray | None:
        weights = self.source_of(subset).description.weights
        return None if weights is None else weights[rows]

    @functools.cached_property
    def scoring(self) -> Scoring:
        return Scoring(self.config, self.source.description.targets, self.metrics)

    @functools.cached_property
    def losses_take_weights(self) -> list[bool]:
        parts = [self.config.loss] if self.config.loss else [phase.loss for phase in self.config.phases]
        return [
            takes(getattr(loss, "forward", loss), "weights") and "weights" not in part.args
            for loss, part in zip(self.losses, parts, strict=True)
        ]


def load_trial(number: int, config: Config, source: Source, test_source: Source | None, loader: PartLoader) -> Trial:
    """Find the parts of a resolved config."""

    def optional(part: Part | None, key: str) -> Function | None:
        return loader.function(part, key) if part else None

    def torch_class(part: Part | None, key: str) -> Any:
        if part is None:
            return None
        found = loader.find(part, key)
        # The decay of a line search is ours to add, whether or not its class knows of any.
        own = {
            name: value for name, value in part.args.items() if name != "weight_decay" or not requires_closure(found)
        }
        check_arguments(found, part.model_copy(update={"args": own}), key, complete=False)
        return found

    def optimizer_code(own: Optimizer, key: str) -> OptimizerCode:
        return OptimizerCode(torch_class(own.part, key), optional(own.constraint, f"{key}.constraint"))

    if any(metric.name in FROM_SCIKIT_LEARN for metric in config.metrics or []):
        importlib.import_module("sklearn.metrics")  # once, and not again in every process that is forked
    factory = loader.find(config.model, "model")
    if not isinstance(factory, nn.Module):
        check_arguments(factory, config.model, "model", complete=True, supplied="info")
    losses: list[Any] = [loader.function(phase.loss, f"phases.{at}.loss") for at, phase in enumerate(config.phases)]
    if config.loss is not None:
        losses = [loss if isinstance(loss := loader.function(config.loss, "loss"), FromModel) else outputs_first(loss)]
    optimizers = {f"phases.{at}.optimizer": phase.optimizer for at, phase in enumerate(config.phases)}
    rules = {at: rule.optimizer for at, rule in enumerate(config.layers) if rule.optimizer}
    trial = Trial(
        number,
        config,
        source,
        test_source,
        factory,
        losses,
        [
            (metric, outputs_first(loader.function(metric, f"metrics.{at}")))
            for at, metric in enumerate(config.metrics or [])
        ],
        optional(config.data.transform, "data.transform"),
        [optimizer_code(own, key) for key, own in (optimizers or {"optimizer": config.optimizer}).items()],
        {at: torch_class(own.part, f"layers.{at}.optimizer") for at, own in rules.items()},
        torch_class(config.schedule.part if config.schedule else None, "schedule"),
    )
    for at, own in rules.items():
        if own.part and closure_use(trial.layer_optimizers[at], own.part):
            message = f"{own.name} computes each batch again, which concerns all layers. Make it the main optimizer."
            raise InputError(message, f"layers.{at}.optimizer")
    return _with_loss_modules(trial, loader)


def _with_loss_modules(trial: Trial, loader: PartLoader) -> Trial:
    part = trial.config.loss
    for at, module in enumerate(map(module_of, trial.losses)):
        if module is None:
            continue
        module.to(trial.dtype)
        if not any(parameter.requires_grad for parameter in module.parameters()):
            continue
        if part is None:
            raise InputError("A phase's loss has parameters. Move them into the model.", f"phases.{at}.loss")
        found = loader.find(part, "loss")
        new = functools.partial(found, **part.args) if inspect.isclass(found) else lambda: copy.deepcopy(module)  # noqa: B023
        return replace(trial, new_loss=new)
    return trial


def resolve(config: Config, source: Source, loader: PartLoader) -> Config:
    """Fill in the defaults that depend on the data or on other settings, apart from the split's."""
    targets = source.description.targets
    metrics = _default_metrics(config, targets) if config.metrics is None else config.metrics
    listed = {"lr": config.schedule.rates[0][1]} if config.schedule and config.schedule.rates else {}
    ranking = config.evaluation.rank_by or next((m.title for m in metrics if m.is_built_in or m.better), "loss")
    loss = None if config.has_own_steps else config.loss or Loss(name=targets.default_loss)
    resolved = config.model_copy(
        update={
            "data": resolve_data(config.data, source),
            "model": _with_default_arguments(config.model, loader, "model"),
            "loss": loss and _with_default_arguments(loss, loader, "loss"),
            "metrics": metrics,
            "train": config.train.model_copy(update={"shard_size": config.train.shard_size or config.train.batch_size}),
            "evaluation": config.evaluation.model_copy(update={"rank_by": ranking}),
            "optimizer": config.optimizer.model_copy(update=config.optimizer.settings | listed if loss else {}),
        }
    )
    _check_class_weights(resolved, targets)
    _check_positive(resolved, targets)
    check_figures(resolved, targets)
    return resolved


def default_arguments(part: Part, loader: PartLoader, key: str) -> dict[str, Any]:
    """Return the defaults of a built-in part's arguments."""
    if not part.is_built_in:
        return {}
    return {
        name: list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
        for name, parameter in inspect.signature(loader.find(part, key)).parameters.items()
        if parameter.default is not parameter.empty and name != "weights"
    }


def _default_metrics(config: Config, targets: Targets) -> list[Metric]:
    loss = config.loss.name if config.loss else None
    if config.sequences and targets.task == "multilabel":
        return [Metric(name="interpolated_map")] if config.evaluation.outputs else []
    if config.model.returns == "raw":
        return []
    if loss in ("dice", "cox"):
        return [Metric(name="dice" if loss == "dice" else "concordance")]
    if (
        loss == "cosine_embedding"
        or config.has_own_steps
        or config.joins_shards
        or (loss == "model" and config.model.output is None)
    ):
        return []
    if targets.values is None and not targets.shape:
        return []
    return [Metric(name="accuracy" if targets.task != "regression" else "rmse" if config.evaluation.outputs else "mae")]


def _with_default_arguments(part: Part, loader: PartLoader, key: str) -> Part:
    return part.model_copy(update={"args": default_arguments(part, loader, key) | part.args})


def _check_class_weights(config: Config, targets: Targets) -> None:
    weights = config.loss.args["weight"] if config.loss and config.loss.name == "cross_entropy" else None
    if isinstance(weights, list) and config.data.classes and len(weights) < targets.outputs:
        message = f"loss.args.weight has {len(weights)} numbers, but there are {targets.outputs} classes."
        raise InputError(f"{message} Give one for each of: {listing(config.data.classes)}.", "loss.args.weight")


def _index_of(label: Any, classes: Sequence[Any]) -> int:
    """YAML reads 1 as a number, where a table's label may be the text "1"."""
    for index, own in enumerate(classes):
        if own == label or str(own) == str(label):
            return index
    raise InputError(f"data.positive is {label!r}, but the classes are {listing(classes)}. Name one.", "data.positive")


def _check_positive(config: Config, targets: Targets) -> None:
    if config.data.positive is not None:
        if len(targets.classes or ()) != 2:
            found = counted(targets.classes, "class") if targets.classes else f"the task {targets.task}"
            raise InputError(
                f"data.positive picks one of two classes, but the data has {found}. Remove it.", "data.positive"
            )
        _index_of(config.data.positive, targets.classes or ())
    if config.model.returns not in (None, "raw") and targets.task == "regression":
        raise InputError("model.returns is for classifiers, but the task is regression. Remove it.", "model.returns")


def check_figures(config: Config, targets: Targets) -> None:
    for index, metric in enumerate(config.metrics or []):
        if not metric.is_built_in or metric.name in TASK_FREE_METRICS:
            continue
        if config.model.returns == "raw" and targets.task != "regression":
            message = f"{metric.name} needs class scores, but model.returns is raw. Have the loss log such a figure."
            raise InputError(message, f"metrics.{index}")
        single_label = metric.name in ("top_k_error", "balanced_accuracy", "mcc")
        if targets.has_events:
            raise InputError(f"{metric.name} does not apply to times and events. Use concordance.", f"metrics.{index}")
        if (metric.name in REGRESSION_METRICS) != (targets.task == "regression") or (
            single_label and targets.task == "multilabel"
        ):
            message = f"{metric.name} does not apply to {targets.task}. Choose another metric, or set data.task."
            raise InputError(message, f"metrics.{index}")
    if config.train.metrics and not any(metric.is_per_row for metric in config.metrics or []):
        message = "train.metrics logs the metrics that are means over rows, such as accuracy or mae, but there is none."
        raise InputError(f"{message} Add one, or remove train.metrics.", "train.metrics")
    if config.train.metrics and config.loss and config.loss.name == "model" and config.loss.args["field"] is None:
        message = "In training the model gives only losses, so train.metrics has no outputs. Set loss.args.field."
        raise InputError(message, "train.metrics")
    titles = ["loss", LOGGED.rstrip("/"), *(metric.title for metric in config.metrics or [])]
    for key, figure in (("monitor", config.evaluation.monitor), ("rank_by", config.evaluation.rank_by or "loss")):
        if not any(f"{figure}/".startswith(f"{title}/") for title in titles):
            message = f'evaluation.{key} is "{figure}", which is not among the metrics. {suggest(figure, titles)}'
            raise InputError(message, f"evaluation.{key}")
        if config.higher_is_better(figure) is None:
            cure = "Give that metric `better: higher` or `lower`"
            cure = f"Set evaluation.better to {{{figure}: higher}}, or to lower" if figure.startswith(LOGGED) else cure
            message = f'It is not known which way "{figure}" improves. {cure}.'
            raise InputError(message, f"evaluation.{key}")
