"""Which trials take the `mlp`'s manual backward pass, and which trials can share a stack.

Both repeat a part of what the shard runner and the loop do, so they would ignore a setting that they do not know.
Hence every config key is classified here, and one that is not keeps its trial out of both. A test fails until it is.
"""

import math
from collections.abc import Hashable, Iterator
from enum import Enum, auto
from typing import Any

from pydantic import BaseModel

from parallel_trainer.optim.rules import RULES
from parallel_trainer.training.fold.trial import Trial

_MOST_VALUES = 2**21  # of the data, which each member holds preprocessed


class Use(Enum):
    """What it means for a trial that a key is not at its default."""

    FREE = auto()  # the members of a stack may differ in it
    SHARED = auto()  # they must agree on it
    BY_VALUE = auto()  # the functions below decide
    ALONE = auto()  # the manual backward pass, but no stack
    RECORDED = auto()  # no manual backward pass, but a stack of members that agree on it
    NEITHER = auto()


# By section. A whole section can only be listed as one that keeps a trial out.
_KEYS: dict[Use, dict[str, str]] = {
    Use.FREE: {
        "": "seed strategy",
        "data": "path exclude targets groups id task classes positive categorical input_types normalize "
        "normalize_targets channels row_axis allow_pickle preload cache",
        "data.table": "name delimiter decimal encoding header skip missing",
        "data.images": "size mode fit folder",
        "model": "returns class_axis",
        "model.init": "name std bias bound",
        "metrics": "name args label better per_row",
        "split": "kind folds seed repeats test inner nested holdout gap ordered column path",
        "train": "epochs shuffle drop_last portable ema",
        "evaluation": "shard_size every monitor report rank_by outputs max_shards better",
        "early_stopping": "patience min_delta optimizer regimes.lr regimes.momentum",
        "optimizer": "lr weight_decay momentum momentum_growth dampening nesterov betas amsgrad eps rho clip_value "
        "clip_norm decay_until_epoch average_from_epoch caffe_biases",
        "layers": "name type index parameters lr_factor gradient_factor decay_factor",
        "layers.init": "name std bias bound",
        "schedule": "warmup gamma step_size milestones fractions starts.epoch starts.lr",
        "warm_start": "path fold trial first_epoch ignore optimizer",
        "checkpoint": "every_seconds snapshot_every keep_last frozen_once",
        "workers": "timeout_seconds",
        "logging": "tensorboard",
        "callbacks": "name args",
    },
    Use.SHARED: {
        "model": "output",
        "train": "batch_size shard_size channels_last",
    },
    Use.BY_VALUE: {
        "data": "inputs",
        "model": "name args dropout",
        "loss": "name args",
        "train": "precision",
        "optimizer": "name",
        "schedule": "name",
        "layers": "train_from_epoch",
    },
    Use.ALONE: {
        "": "sampler",
        "train": "epoch_size batches_per_round metrics",
        "optimizer": "args max_iter history_size line_search_fn constraint",
        "schedule": "args per",
        "layers": "optimizer",
        "logging": "every_steps",
    },
    Use.RECORDED: {"data": "weights encode_labels encode_categories", "model": "frozen tie eval_mode"},
    Use.NEITHER: {
        "": "sequences phases",
        "data": "dataset validation collate transform",
        "model": "lightning",
        "loss": "whole_batch max_rows",
        "train": "math_threads",
    },
}
USES = {
    f"{section}.{name}".lstrip("."): use
    for use, sections in _KEYS.items()
    for section, names in sections.items()
    for name in names.split()
}


def why_alone(trial: Trial) -> str | None:
    """Return what keeps a trial's folds out of stacks, as far as its config and data tell."""
    config, data = trial.config, trial.source.description
    if keys := [key for key, _, use in _settings(config) if use in (Use.ALONE, Use.NEITHER)]:
        key = "phases" if config.phases else keys[0]
        return "metrics is empty" if key == "metrics" else f"{key} is set"
    if any(rule.train_from_epoch for rule in config.layers):
        return "layers.train_from_epoch is set"
    if config.joins_shards:
        return "the loss sees the whole batch"
    if config.optimizer.name not in RULES:
        return f"the optimizer is {config.optimizer.name}"
    if trial.scheduler:
        return "the schedule is a torch scheduler"
    if trial.source.slow or data.rows * sum(map(math.prod, data.input_shapes)) > _MOST_VALUES:
        return f"the inputs stay on disk, or have more than {_MOST_VALUES:,} values"
    return None


def stack_key(trial: Trial) -> Hashable:
    """Return what trials must share to be stacked. Of the `mlp`, members may differ in their rate of dropout."""
    config, data = trial.config, trial.source.description
    shared = [(key, value) for key, value, use in _settings(config) if use in (Use.SHARED, Use.RECORDED)]
    model: object = config.model.name, config.model.args, config.model.dropout
    return repr((shared, model, config.loss, config.train.precision, data.input_shapes, data.targets.outputs))


def _settings(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, Any, Use]]:
    """Yield each key that is not at its default, with its value and its use."""
    for name, field in type(section).model_fields.items():
        key, value = prefix + name, getattr(section, name)
        if value == field.default:
            continue
        sections = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, BaseModel)]
        if key in USES or not sections:
            yield key, value, USES.get(key, Use.NEITHER)
        else:
            for inner in sections:
                yield from _settings(inner, f"{key}.")
