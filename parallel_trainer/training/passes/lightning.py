"""Calls a LightningModule's steps on one shard, and reads what they gave to `self.log`.

A torchmetrics object starts anew in each shard, and a fold's states are merged.
"""

import copy
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.config.built_in import LOGGED
from parallel_trainer.objectives.reading import is_tracing
from parallel_trainer.objectives.terms import Term, Totals, logged_term, terms_of
from parallel_trainer.runtime.batches import WHOLE
from parallel_trainer.support import private_api
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import map_leaves
from parallel_trainer.training.model.lightning_trainer import defines, trainer_of
from parallel_trainer.training.types.shards import Shard, Subset

VALIDATION_LOSSES = ("log/val_loss", "log/val/loss", "log/valid_loss", "log/validation_loss")


States = dict[str, tuple[str, dict[str, Any]]]
"""For each name that was logged, the metric's place in the model, and the states of it and of those within it."""


def training_terms(model: nn.Module, pair: tuple[Any, Any], rows: int, shard: Shard) -> list[Term]:
    """A step that returns None trains nothing."""
    value = _called(model, "training_step", pair, shard)
    if isinstance(value, Mapping) and "loss" not in value:
        raise InputError('training_step returns a dict without "loss". Add that key.', "model")
    value = value["loss"] if isinstance(value, Mapping) else value
    return [
        *([] if value is None else terms_of(_scalar(value), rows)),
        *take_logged(model, rows, merged_later=False)[0],
    ]


def validation_terms(
    model: nn.Module, pair: tuple[Any, Any], rows: int, shard: Shard
) -> tuple[list[Term], States | None]:
    """The loss is what the step logs as val_loss, or else the single number that it returns."""
    if not defines(model, "validation_step"):
        return [], None
    value = _called(model, "validation_step", pair, shard)
    value = value.get("loss", value.get("val_loss")) if isinstance(value, Mapping) else value
    terms, states = take_logged(model, rows, merged_later=True)
    loss = [term._replace(name="loss") for term in terms if term.name in VALIDATION_LOSSES][:1]
    if not loss and not is_validation_loss(states) and isinstance(value, Tensor) and value.ndim == 0:
        loss = terms_of(value, rows)
    return loss + terms, states or None


def _called(model: nn.Module, name: str, pair: tuple[Any, Any], shard: Shard) -> Any:
    trainer, step, is_training = trainer_of(model), getattr(model, name), shard.subset == Subset.TRAINING
    trainer.current_epoch, trainer.training, trainer.logged = shard.epoch - 1, is_training, {}
    trainer.global_step = (shard.epoch - is_training) * trainer.num_training_batches + shard.batch
    _reset_metrics(model)
    batch = pair[0][WHOLE] if _is_whole(pair[0]) else list(pair)
    if trainer.takes_index[name]:
        return step(batch, shard.batch if is_training else shard.position)
    return step(batch)


def _reset_metrics(model: nn.Module) -> None:
    """A step that uses one is not traced."""
    for metric in () if is_tracing() else metrics_of(model).values():
        metric.reset()


def _is_whole(inputs: Any) -> bool:
    return type(inputs) is dict and WHOLE in inputs


def _scalar(value: Any) -> Any:
    return value.reshape(()) if isinstance(value, Tensor) and value.numel() == 1 else value


def metrics_of(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(type(module), "merge_state")}


def take_logged(model: nn.Module, rows: int, *, merged_later: bool) -> tuple[list[Term], States]:
    trainer, terms, states = trainer_of(model), [], States()
    for name, (value, batch_size) in trainer.logged.items():
        if isinstance(value, nn.Module) and merged_later:
            places = {id(metric): place for place, metric in metrics_of(model).items()}
            if id(value) not in places:
                raise InputError(f'The metric logged as "{name}" is no attribute of the module. Make it one.', "model")
            own = {place: metric.metric_state for place, metric in metrics_of(value).items()}
            states[name] = places[id(value)], map_leaves(_array, own)
            continue
        value = value.compute() if hasattr(value, "compute") else value
        terms.append(logged_term(name, value.reshape(()) if isinstance(value, Tensor) else value, batch_size or rows))
    trainer.logged = {}
    _reset_metrics(model)  # which a shard that has begun already may be about to use
    return terms, states


def merged_metrics(model: nn.Module, shards: list[States]) -> Totals:
    totals: Totals = {}
    for name in dict.fromkeys(name for states in shards for name in states):
        own = [states[name] for states in shards if name in states]
        metric: Any = copy.deepcopy(model.get_submodule(own[0][0])).cpu()
        metric.reset()
        for place, part in metrics_of(metric).items():
            _merge(part, [map_leaves(torch.tensor, state[place]) for _, state in own], name)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it was never updated
            value = metric.compute()
        totals[LOGGED + name] = float(value) if value.numel() == 1 else math.nan, 1.0
        if LOGGED + name in VALIDATION_LOSSES:
            totals["loss"] = totals[LOGGED + name]
    return totals


def _array(state: Tensor) -> np.ndarray:
    return (state.float() if state.dtype == torch.bfloat16 else state).numpy(force=True).copy()


def _merge(metric: Any, states: list[dict[str, Any]], name: str) -> None:
    """Join the shards' states as torchmetrics joins those of several processes."""
    for key, reduction in private_api.state_reductions(metric).items():
        each = [state[key] for state in states]
        if isinstance(each[0], list):
            setattr(metric, key, [piece for own in each for piece in own])
        elif len(each) == 1:
            setattr(metric, key, each[0])
        elif reduction is not None:
            setattr(metric, key, reduction(torch.stack(each)))
        elif type(metric).compute.__module__.startswith("torchmetrics"):  # its `compute` joins them
            setattr(metric, key, torch.stack(each))
        else:
            raise InputError(
                f'The metric logged as "{name}" does not say how the "{key}" of several shards are joined. Give '
                'add_state a dist_reduce_fx, such as "sum".',
                "model",
            )


def is_validation_loss(names: Iterable[str]) -> bool:
    return any(LOGGED + name in VALIDATION_LOSSES for name in names)
