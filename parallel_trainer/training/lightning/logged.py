"""What `self.log` was given. A torchmetrics object starts anew in each shard, and a fold's states are merged."""

import copy
import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from parallel_trainer.config.built_in import LOGGED
from parallel_trainer.errors import InputError
from parallel_trainer.nested import map_leaves
from parallel_trainer.objectives.terms import Term, Totals, logged_term
from parallel_trainer.training.lightning.trainer import trainer_of

VALIDATION_LOSSES = ("log/val_loss", "log/val/loss", "log/valid_loss", "log/validation_loss")

States = dict[str, tuple[str, dict[str, Any]]]
"""For each name that was logged, the metric's place in the model, and its state as arrays."""


def metrics_of(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(type(module), "merge_state")}


def take_logged(model: nn.Module, rows: int, *, merged_later: bool) -> tuple[list[Term], States]:
    trainer, terms, states = trainer_of(model), [], States()
    for name, (value, batch_size) in trainer.logged.items():
        if isinstance(value, nn.Module) and merged_later:
            places = {id(metric): place for place, metric in metrics_of(model).items()}
            if id(value) not in places:
                raise InputError(f'The metric logged as "{name}" is no attribute of the module. Make it one.', "model")
            metric: Any = value
            states[name] = places[id(value)], map_leaves(lambda one: one.cpu().numpy().copy(), metric.metric_state)
            continue
        value = value.compute() if hasattr(value, "compute") else value
        terms.append(logged_term(name, value.reshape(()) if isinstance(value, Tensor) else value, batch_size or rows))
    trainer.logged = {}
    return terms, states


def merged_metrics(model: nn.Module, shards: list[States]) -> Totals:
    totals: Totals = {}
    for name in dict.fromkeys(name for states in shards for name in states):
        own = [states[name] for states in shards if name in states]
        metric: Any = copy.deepcopy(model.get_submodule(own[0][0])).cpu()
        metric.reset()
        for _, state in own:
            metric.merge_state(map_leaves(torch.tensor, state))
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it was never updated
            value = metric.compute()
        totals[LOGGED + name] = float(value) if value.numel() == 1 else math.nan, 1.0
        if LOGGED + name in VALIDATION_LOSSES:
            totals["loss"] = totals[LOGGED + name]
    return totals


def is_validation_loss(names: Iterable[str]) -> bool:
    return any(LOGGED + name in VALIDATION_LOSSES for name in names)
