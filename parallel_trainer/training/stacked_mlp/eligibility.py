"""Which trials take the `mlp`'s manual backward pass, and which of those can share a stack.

Both repeat a part of what the shard runner and the loop do, so they would ignore a setting that they do not know.
Hence every config key is classified here, and one that is not sends its trial to autograd. A test fails until it is.
"""

import itertools
import math
import operator
from collections.abc import Hashable, Iterator
from enum import Enum, auto
from typing import Any

import numpy as np
from pydantic import BaseModel

from parallel_trainer.training.trial import Trial

_MOST_WEIGHTS = 100_000  # past that, arithmetic outweighs dispatch, and a stack outgrows the cache
_MOST_VALUES = 2**21  # of the data, which each member holds preprocessed

_PLAIN_LOSSES: dict[str, dict[str, object]] = {
    "cross_entropy": {"weight": None, "label_smoothing": 0},
    "binary_cross_entropy": {"pos_weight": None},
    "mse": {},
    "l1": {},
}


class Use(Enum):
    """What it means for a trial that a key is not at its default."""

    FREE = auto()  # the members of a stack may differ in it
    SHARED = auto()  # they must agree on it
    BY_VALUE = auto()  # the functions below decide
    ALONE = auto()  # the manual backward pass, but no stack
    AUTOGRAD = auto()  # neither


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
        "train": "epochs shuffle drop_last channels_last portable",
        "evaluation": "shard_size every monitor report rank_by outputs max_shards",
        "early_stopping": "patience min_delta optimizer regimes.lr regimes.momentum",
        "optimizer": "lr weight_decay momentum_growth",
        "schedule": "warmup gamma step_size milestones fractions starts.epoch starts.lr",
        "warm_start": "path fold trial first_epoch ignore",
        "checkpoint": "every_seconds snapshot_every keep_last",
        "workers": "timeout_seconds",
        "logging": "tensorboard",
        "callbacks": "name args",
    },
    Use.SHARED: {
        "model": "output",
        "train": "batch_size shard_size",
        "optimizer": "dampening nesterov betas amsgrad eps decay_until_epoch clip_value",
    },
    Use.BY_VALUE: {
        "data": "inputs",
        "model": "name args dropout",
        "loss": "name args",
        "train": "precision",
        "optimizer": "name momentum",
        "schedule": "name",
        "layers": "train_from_epoch",
    },
    Use.ALONE: {
        "": "sampler",
        "train": "epoch_size batches_per_round ema metrics",
        "optimizer": "args rho max_iter history_size line_search_fn average_from_epoch caffe_biases "
        "clip_norm constraint",
        "schedule": "args per",
        "layers": "name type index parameters lr_factor gradient_factor decay_factor init",
        "warm_start": "optimizer",  # the layers that it ignored have taken fewer steps than the others
    },
    Use.AUTOGRAD: {
        "": "sequences",
        "data": "weights dataset collate transform encode_labels",
        "model": "frozen tie eval_mode",
    },
}
USES = {
    f"{section}.{name}".lstrip("."): use
    for use, sections in _KEYS.items()
    for section, names in sections.items()
    for name in names.split()
}


def has_manual_backward(trial: Trial) -> bool:
    """Tell whether a trial's gradient is `MlpGradient`'s, on a CPU. That depends on the experiment alone."""
    config, targets, loss = trial.config, trial.source.description.targets, trial.config.loss
    if config.model.name != "mlp" or loss is None or loss.name not in _PLAIN_LOSSES or targets.values is None:
        return False
    if any(use == Use.AUTOGRAD for _, _, use in _settings(config)):
        return False
    thaws = any(rule.train_from_epoch for rule in config.layers)
    if thaws or config.data.keywords or config.train.precision == "bfloat16":
        return False
    if any(loss.args[name] != value for name, value in _PLAIN_LOSSES[loss.name].items()):
        return False
    values = targets.values
    if loss.name == "cross_entropy":
        return values.ndim == 1 and values.dtype.kind == "i" and not (values == targets.ignore_index).any()
    return values[0].size == targets.outputs


def stack_key(trial: Trial) -> Hashable | None:
    """Return what trials must share to be stacked, or None for one that trains alone."""
    config, data, optimizer = trial.config, trial.source.description, trial.config.optimizer
    if not has_manual_backward(trial) or any(use == Use.ALONE for _, _, use in _settings(config)):
        return None
    if optimizer.name not in ("sgd", "adam", "adamw") or trial.scheduler or trial.source.slow:
        return None
    widths = [math.prod(data.input_shapes[0]), *np.ravel(config.model.args["hidden"]).tolist(), data.targets.outputs]
    weights = sum(itertools.starmap(operator.mul, itertools.pairwise(widths)))
    if weights > _MOST_WEIGHTS or data.rows * widths[0] > _MOST_VALUES:
        return None
    shared = [(key, value) for key, value, use in _settings(config) if use == Use.SHARED]
    dropout = bool(config.model.args["dropout"] and config.model.dropout != 0)
    shape = widths, config.model.args["activation"], dropout, config.loss and config.loss.name
    return repr((shared, shape, optimizer.name, bool(optimizer.momentum), config.train.precision))


def _settings(section: BaseModel, prefix: str = "") -> Iterator[tuple[str, Any, Use]]:
    """Yield each key that is not at its default, with its value and its use."""
    for name, field in type(section).model_fields.items():
        key, value = prefix + name, getattr(section, name)
        if value == field.default:
            continue
        sections = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, BaseModel)]
        if key in USES or not sections:
            yield key, value, USES.get(key, Use.AUTOGRAD)
        else:
            for inner in sections:
                yield from _settings(inner, f"{key}.")
