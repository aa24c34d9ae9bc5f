"""A trial: one config with every default filled in, its data loaded and its parts found."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from parallel_trainer.config.built_in import REGRESSION_METRICS
from parallel_trainer.config.schema import Config, Loss, Metric
from parallel_trainer.config.sections import Part
from parallel_trainer.data.loading import resolve_data
from parallel_trainer.data.source import Source
from parallel_trainer.data.targets import Targets
from parallel_trainer.errors import InputError, listing, suggest
from parallel_trainer.parts.library import Library, check_arguments
from parallel_trainer.training.work import Subset

Function = Callable[..., Any]


@dataclass(frozen=True)
class Trial:
    number: int
    config: Config
    source: Source
    test_source: Source | None
    factory: Function | nn.Module
    loss: Function
    metrics: list[tuple[Metric, Function]]
    transform: Function | None
    constraint: Function | None

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.config.train.precision == "float64" else torch.float32

    def source_of(self, subset: int) -> Source:
        return self.test_source if subset == Subset.TEST and self.test_source else self.source


def load_trial(number: int, config: Config, source: Source, test_source: Source | None, library: Library) -> Trial:
    """Find the parts of a resolved config."""
    assert config.loss is not None

    def optional(part: Part | None, key: str) -> Function | None:
        return library.function(part, key) if part else None

    factory = library.find(config.model, "model")
    if not isinstance(factory, nn.Module):
        check_arguments(factory, config.model, "model", complete=True, supplied="info")
    loss = library.function(config.loss, "loss")
    trial = Trial(
        number,
        config,
        source,
        test_source,
        factory,
        loss,
        [(metric, library.function(metric, f"metrics.{at}")) for at, metric in enumerate(config.metrics or [])],
        optional(config.data.transform, "data.transform"),
        optional(config.optimizer.constraint, "optimizer.constraint"),
    )
    if isinstance(loss, nn.Module):
        if any(parameter.requires_grad for parameter in loss.parameters()):
            raise InputError("The loss has parameters, which would not be trained. Move them into the model.", "loss")
        loss.to(trial.dtype)
    return trial


def resolve(config: Config, source: Source, library: Library) -> Config:
    """Fill in the defaults that depend on the data or on other settings, apart from the split's."""
    targets = source.description.targets
    metrics = config.metrics
    if metrics is None:
        known = targets.values is not None or bool(targets.shape)
        metrics = [Metric(name="rmse" if targets.task == "regression" else "accuracy")] if known else []
    ranking = config.evaluation.rank_by or next((m.title for m in metrics if m.is_built_in or m.better), "loss")
    resolved = config.model_copy(
        update={
            "data": resolve_data(config.data, source),
            "model": _with_default_arguments(config.model, library, "model"),
            "loss": _with_default_arguments(config.loss or Loss(name=targets.default_loss), library, "loss"),
            "metrics": metrics,
            "train": config.train.model_copy(update={"shard_size": config.train.shard_size or config.train.batch_size}),
            "evaluation": config.evaluation.model_copy(update={"rank_by": ranking}),
            "optimizer": config.optimizer.model_copy(update=config.optimizer.settings),
        }
    )
    _check_class_weights(resolved, targets)
    _check_figures(resolved, targets)
    return resolved


def default_arguments(part: Part, library: Library, key: str) -> dict[str, Any]:
    """Return the defaults of a built-in part's arguments."""
    if not part.is_built_in:
        return {}
    return {
        name: list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
        for name, parameter in inspect.signature(library.find(part, key)).parameters.items()
        if parameter.default is not parameter.empty
    }


def _with_default_arguments(part: Part, library: Library, key: str) -> Part:
    return part.model_copy(update={"args": default_arguments(part, library, key) | part.args})


def _check_class_weights(config: Config, targets: Targets) -> None:
    weights = config.loss.args["weight"] if config.loss and config.loss.name == "cross_entropy" else None
    if isinstance(weights, list) and config.data.classes and len(weights) < targets.outputs:
        message = f"loss.args.weight has {len(weights)} numbers, but there are {targets.outputs} classes."
        raise InputError(f"{message} Give one for each of: {listing(config.data.classes)}.", "loss.args.weight")


def _check_figures(config: Config, targets: Targets) -> None:
    for index, metric in enumerate(config.metrics or []):
        if not metric.is_built_in:
            continue
        single_label = metric.name in ("top_k_error", "balanced_accuracy")
        if (metric.name in REGRESSION_METRICS) != (targets.task == "regression") or (
            single_label and targets.task == "multilabel"
        ):
            message = f"{metric.name} does not apply to {targets.task}. Choose another metric, or set data.task."
            raise InputError(message, f"metrics.{index}")
    titles = ["loss", *(metric.title for metric in config.metrics or [])]
    for key, figure in (("monitor", config.evaluation.monitor), ("rank_by", config.evaluation.rank_by or "loss")):
        if not any(f"{figure}/".startswith(f"{title}/") for title in titles):
            message = f'evaluation.{key} is "{figure}", which is not among the metrics. {suggest(figure, titles)}'
            raise InputError(message, f"evaluation.{key}")
        if config.higher_is_better(figure) is None:
            message = f'It is not known which way "{figure}" improves. Give that metric `better: higher` or `lower`.'
            raise InputError(message, f"evaluation.{key}")
