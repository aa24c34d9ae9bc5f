"""Calls a LightningModule's steps on one shard."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from parallel_trainer.data.user_batches import WHOLE
from parallel_trainer.errors import InputError
from parallel_trainer.objectives.terms import Term, terms_of
from parallel_trainer.training.lightning.logged import (
    VALIDATION_LOSSES,
    States,
    is_validation_loss,
    metrics_of,
    take_logged,
)
from parallel_trainer.training.lightning.trainer import defines, trainer_of
from parallel_trainer.training.model.calls import call
from parallel_trainer.training.protocol import Shard, Subset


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


def predicted(model: nn.Module, inputs: Any) -> Any:
    """Call the model's `forward`, which a model with steps of its own need not have."""
    if type(model).forward is nn.Module.forward or (hasattr(model, "log_dict") and not defines(model, "forward")):
        raise InputError(f"{type(model).__name__} has no forward, so it cannot predict or be scored. Add one.", "model")
    return model(inputs[WHOLE]) if _is_whole(inputs) else call(model, inputs)


def _called(model: nn.Module, name: str, pair: tuple[Any, Any], shard: Shard) -> Any:
    trainer, step, is_training = trainer_of(model), getattr(model, name), shard.subset == Subset.TRAINING
    trainer.current_epoch, trainer.training, trainer.logged = shard.epoch - 1, is_training, {}
    trainer.global_step = (shard.epoch - is_training) * trainer.num_training_batches + shard.batch
    for metric in metrics_of(model).values():
        metric.reset()
    batch = pair[0][WHOLE] if _is_whole(pair[0]) else list(pair)
    index = [shard.batch if is_training else shard.position] * (len(inspect.signature(step).parameters) > 1)
    return step(batch, *index)


def _is_whole(inputs: Any) -> bool:
    return type(inputs) is dict and WHOLE in inputs


def _scalar(value: Any) -> Any:
    return value.reshape(()) if isinstance(value, Tensor) and value.numel() == 1 else value
