"""How the built-in model `table` is fed and trained, wherever its config does not say otherwise."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from parallel_trainer.config.keys import are_related, flatten
from parallel_trainer.config.schema import Config
from parallel_trainer.data.source import Description

_SHARE_TRAINED_ON = 0.8 * 0.8  # by a member of one of five folds
_EPOCHS_AVERAGED = 2
_FEW_ROWS, _MANY_ROWS = 1000, 10_000


def with_table_inputs(config: Config) -> Config:
    """Set what decides how the data is read."""
    if config.model.name != "table" or config.data.dataset is not None:
        return config
    raw = (
        {}
        if config.data.preprocess or config.data.keywords
        else {"data.encode_categories": "codes", "data.missing": "nan"}
    )
    return _where_open(config, {"data.normalize": "standard", **raw})


def with_table_training(config: Config, data: Description) -> Config:
    """Set what follows from the table's size and its targets."""
    if config.model.name != "table":
        return config
    rows = _SHARE_TRAINED_ON * data.rows
    config = _where_open(config, {"train.batch_size": min(512, max(32, 2 ** round(math.log2(2 * math.sqrt(rows)))))})
    steps = math.ceil(rows / config.train.batch_size)
    values: dict[str, Any] = {
        "train.epochs": 200,
        "train.ema": round(1 - 1 / (_EPOCHS_AVERAGED * steps), 6),
        "early_stopping.patience": 10 if data.targets.task == "regression" and data.rows < _MANY_ROWS else 6,
        "evaluation.report": "best",
    }
    if config.train.shuffle and not config.is_endless:  # a step on a few rows is as long as any, and mostly noise
        values["train.drop_last"] = True
    if config.optimizer.name == "adamw":
        decay = 0.3 if data.rows < _FEW_ROWS else 0.02
        values |= {"optimizer.lr": 0.01, "optimizer.betas": [0.9, 0.95], "optimizer.weight_decay": decay}
    is_of_values = data.targets.task == "regression" and data.targets.values is not None and not data.targets.has_events
    if is_of_values and config.data.dataset is None and (config.loss is None or config.loss.name in ("mse", "l1")):
        values["data.normalize_targets"] = "standard"
    if config.split.inner is None and config.evaluation.outputs:
        values["split.bag"] = bag_size(data, 8 if data.rows < _FEW_ROWS else 5)
    return _where_open(config, values)


def bag_size(data: Description, wanted: int) -> int:
    """Half of the groups, and half of the largest class, must be enough to give each member some."""
    units = data.rows if data.groups is None else len(np.unique(data.groups))
    if data.targets.strata is not None:
        units = min(units, int(np.unique(data.targets.strata[data.labelled], return_counts=True)[1].max()))
    return max(2, min(wanted, units // 2))


def _where_open(config: Config, values: Mapping[str, Any]) -> Config:
    """A key that is given as null is not open."""
    given = flatten(config.model_dump(exclude_unset=True))
    return config.with_values({k: v for k, v in values.items() if not any(are_related(k, own) for own in given)})
