"""Fills in what a config leaves to the data, and checks the two against each other."""

import inspect
from typing import Any

from parallel_trainer.config.built_in import LOGGED, METRIC_TRAITS, TASK_FREE_METRICS
from parallel_trainer.config.data import Split
from parallel_trainer.config.keys import flatten
from parallel_trainer.config.schema import Config, Loss, Metric
from parallel_trainer.config.sections import Part
from parallel_trainer.data.loading import resolve_data
from parallel_trainer.data.source import Source
from parallel_trainer.data.targets import Targets
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, listing, suggest
from parallel_trainer.training.fold.trial import class_index


def resolve(config: Config, source: Source, loader: PartLoader, split: Split, *, prunes: bool = False) -> Config:
    """Fill in the defaults that depend on the data or on other settings. `split` is resolved already.

    Halving ranks a `fit` by what that logs, which by default is its loss.
    """
    targets = source.description.targets
    metrics = _default_metrics(config, targets) if config.metrics is None else config.metrics
    ranking = config.evaluation.rank_by or next((m.title for m in metrics if m.is_built_in or m.better), "loss")
    values: dict[str, Any] = {
        "data": resolve_data(config.data, source).model_dump(exclude_unset=True),
        "metrics": [metric.model_dump() for metric in metrics],
        "split": split.model_dump(),
        "evaluation.rank_by": config.evaluation.rank_by or "loss" if config.fit and prunes else ranking,
    }
    if split.bag and "report" not in config.evaluation.model_fields_set:
        values["evaluation.report"] = "best"
    if not config.fit:
        values["model.args"] = _default_arguments(config.model, loader, "model") | config.model.args
        values["train.shard_size"] = config.train.shard_size or config.train.batch_size
    if not (config.has_own_steps or config.fit):
        loss = config.loss or Loss(name=targets.default_loss)
        values["loss"] = loss.model_dump() | {"args": _default_arguments(loss, loader, "loss") | loss.args}
        if loss.name in ("mse", "l1", "binary_cross_entropy") and targets.has_missing:
            values["loss"]["args"]["skip_missing"] = True
        values |= flatten(config.optimizer.settings, "optimizer") if config.optimizer.settings else {}
        if config.schedule and config.schedule.rates:
            values["optimizer.lr"] = config.schedule.rates[0][1]
    if config.data.positive is None and targets.positive == 0:  # so that no fold is reused that took the second
        values["data.positive"] = (targets.classes or ())[0]
    resolved = config.with_values(values)
    _check_class_weights(resolved, targets)
    _check_positive(resolved, targets)
    check_metrics(resolved, targets)
    return resolved


def _default_arguments(part: Part, loader: PartLoader, key: str) -> dict[str, Any]:
    """Return the defaults of a built-in part's arguments."""
    if not part.is_built_in:
        return {}
    return {
        name: list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
        for name, parameter in inspect.signature(loader.find(part, key)).parameters.items()
        if parameter.default is not parameter.empty and name not in ("weights", "skip_missing")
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


def _check_class_weights(config: Config, targets: Targets) -> None:
    weights = config.loss.args["weight"] if config.loss and config.loss.name == "cross_entropy" else None
    if isinstance(weights, list) and config.data.classes and len(weights) < targets.outputs:
        message = f"loss.args.weight has {len(weights)} numbers, but there are {targets.outputs} classes."
        raise InputError(f"{message} Give one for each of: {listing(config.data.classes)}.", "loss.args.weight")


def _check_positive(config: Config, targets: Targets) -> None:
    if config.data.positive is not None:
        if len(targets.classes or ()) != 2:
            found = counted(targets.classes, "class") if targets.classes else f"the task {targets.task}"
            raise InputError(
                f"data.positive picks one of two classes, but the data has {found}. Remove it.", "data.positive"
            )
        class_index(config.data.positive, targets.classes or ())
    if (
        config.model.returns not in (None, "raw")
        and targets.task == "regression"
        and (not config.fit or config.fit.returns)
    ):
        key = "fit.returns" if config.fit else "model.returns"
        raise InputError(f"{key} is for classifiers, but the task is regression. Remove it.", key)


def check_metrics(config: Config, targets: Targets) -> None:
    for index, metric in enumerate(config.metrics or []):
        if not metric.is_built_in or metric.name in TASK_FREE_METRICS:
            continue
        if config.model.returns == "raw" and targets.task != "regression":
            message = f"{metric.name} needs class scores, but model.returns is raw. Have the loss log such a value."
            raise InputError(message, f"metrics.{index}")
        if targets.has_events:
            raise InputError(f"{metric.name} does not apply to times and events. Use concordance.", f"metrics.{index}")
        if targets.task not in METRIC_TRAITS[metric.name].tasks:
            message = f"{metric.name} does not apply to {targets.task}. Choose another metric, or set data.task."
            raise InputError(message, f"metrics.{index}")
    if config.train.metrics and not any(metric.is_per_row for metric in config.metrics or []):
        message = "train.metrics logs the metrics that are means over rows, such as accuracy or mae, but there is none."
        raise InputError(f"{message} Add one, or remove train.metrics.", "train.metrics")
    if config.train.metrics and config.loss and config.loss.name == "model" and config.loss.args["field"] is None:
        message = "In training the model gives only losses, so train.metrics has no outputs. Set loss.args.field."
        raise InputError(message, "train.metrics")
    titles = ["loss", LOGGED.rstrip("/"), *(metric.title for metric in config.metrics or [])]
    for key, name in (("monitor", config.evaluation.monitor), ("rank_by", config.evaluation.rank_by or "loss")):
        if not any(f"{name}/".startswith(f"{title}/") for title in titles):
            message = f'evaluation.{key} is "{name}", which is not among the metrics. {suggest(name, titles)}'
            raise InputError(message, f"evaluation.{key}")
        if config.higher_is_better(name) is None:
            fix = "Give that metric `better: higher` or `lower`"
            fix = f"Set evaluation.better to {{{name}: higher}}, or to lower" if name.startswith(LOGGED) else fix
            message = f'It is not known which way "{name}" improves. {fix}.'
            raise InputError(message, f"evaluation.{key}")
