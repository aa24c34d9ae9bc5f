"""Calls what a `fit` has returned on rows that it has not seen, and makes sure of what that gives."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.checks.rehearsal.data_flow import DataFlow, Kind
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.dataset_source import DatasetSource
from parallel_trainer.data.source import Source
from parallel_trainer.data.targets import Targets
from parallel_trainer.fitting.estimators import predictions_of
from parallel_trainer.fitting.handle import inputs_of
from parallel_trainer.objectives.metrics import log_loss
from parallel_trainer.runtime.arrays import cut, dense
from parallel_trainer.runtime.calls import call
from parallel_trainer.runtime.estimates import estimates
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import map_leaves
from parallel_trainer.support.seeds import Purpose
from parallel_trainer.support.text import counted, listing
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.loop.evaluate import Evaluation
from parallel_trainer.training.passes.metrics import metric_values, read_scored_rows, shard_scores
from parallel_trainer.training.types.shards import Subset

_ROUNDING = 1e-2


def check_predictor(predictor: Any) -> None:
    if not (callable(predictor) or hasattr(predictor, "predict")):
        found = "nothing" if predictor is None else f"a {type(predictor).__name__}"
        raise InputError(
            f"fit returned {found}. Return what predicts: a function of the inputs, an nn.Module or an estimator.",
            "fit",
        )


def predictions(predictor: Any, trial: Trial, source: Source, rows: np.ndarray) -> np.ndarray:
    """Return probabilities or values. A function or an estimator is given all the rows at once."""
    assert trial.config.fit is not None
    kind, returns = trial.source.description.targets, trial.config.fit.returns
    if isinstance(predictor, nn.Module):
        outputs, last = _outputs_of_module(predictor, source, cut(rows, trial.config.evaluation.shard_size))
        are_logits = last in (Kind.LINEAR, Kind.LOG_SOFTMAX) or not _are_probabilities(outputs)
        returns = returns or ("logits" if are_logits else None)
    elif (estimator := _estimator_behind(predictor)) is not None:
        outputs = _as_array(predictions_of(estimator, inputs_of(source, rows), kind))
    else:
        inputs = inputs_of(source, rows)
        index = inputs.index.copy() if hasattr(inputs, "iloc") else None
        outputs = _as_array(_in_order(predictor(inputs), index, kind), of_classes=kind.task == "classification")
    _check_shape(outputs, len(rows), trial)
    if not np.isfinite(outputs).all():
        row = rows[np.isfinite(outputs).reshape(len(rows), -1).all(axis=1).argmin()]
        raise InputError(f"What fit returned gives NaN or infinity for row {row}. Has its training diverged?", "fit")
    if kind.task == "regression":
        return outputs
    if returns == "logits":
        return estimates(outputs, kind.task, returns)
    if not _are_probabilities(outputs):
        raise InputError(
            f"What fit returned gives values from {outputs.min():.3g} to {outputs.max():.3g}, but the task is "
            f"{kind.task}, which needs probabilities. If these are logits, set fit.returns to logits. If the targets "
            "are quantities, set data.task to regression.",
            "fit",
        )
    return outputs


def targets_of(trial: Trial, source: Source, rows: np.ndarray) -> Any:
    """Return the targets as they are scored: classes by their indices."""
    values = source.description.targets.values
    if values is not None:
        return values[rows]
    if not (source.description.has_targets and trial.config.data.target_names):
        return None
    if isinstance(source, ArraySource):
        return source.fetch(rows, False, 0)[1]
    shards = cut(rows, trial.config.evaluation.shard_size)
    pieces = [source.assemble(source.fetch(own, False, 0), [], torch.float64)[1] for own in shards]
    return torch.cat(pieces).numpy() if isinstance(pieces[0], Tensor) else None


def _estimator_behind(predictor: Any) -> Any:
    """Its own `predict` or `predict_proba` stands for it, since it knows which class each column is of."""
    owner = getattr(predictor, "__self__", None)
    if getattr(predictor, "__name__", "") in ("predict", "predict_proba") and hasattr(owner, "predict_proba"):
        return owner
    return predictor if hasattr(predictor, "predict_proba") or not callable(predictor) else None


def _in_order(found: Any, index: Any, kind: Targets) -> Any:
    """A Series or a DataFrame goes by its labels, where those are the rows' and the classes'."""
    if not hasattr(found, "iloc"):
        return found
    is_renumbered = type(found.index).__name__ == "RangeIndex" and found.index.step == 1
    if index is not None and index.is_unique and not is_renumbered and set(found.index) == set(index):
        found = found.loc[index]
    columns = {str(name): name for name in getattr(found, "columns", ())}
    names = [str(label) for label in kind.classes or ()]
    return found[[columns[name] for name in names]] if names and columns.keys() == set(names) else found


def _outputs_of_module(module: nn.Module, source: Source, shards: list[np.ndarray]) -> tuple[np.ndarray, Kind | None]:
    """Return them, and the operation that gave them their meaning."""
    like = next((own for own in module.parameters() if own.is_floating_point()), torch.zeros(()))

    def inputs(rows: np.ndarray) -> Any:
        if isinstance(source, DatasetSource):
            found = source.assemble(source.fetch(rows, False, 0), [], like.dtype)[0]
        else:
            found = map_leaves(_as_tensor, inputs_of(source, rows))
        return map_leaves(lambda own: _moved(own, like), found)

    with torch.no_grad():
        module.eval()
        pieces = [call(module, inputs(rows)) for rows in shards]
        with DataFlow(module) as flow:
            last = flow.lineage(_tensor_in(call(module, inputs(shards[0][:2])))).kind
    return np.concatenate([_as_array(_tensor_in(piece)) for piece in pieces]), last


def _tensor_in(output: Any) -> Any:
    return output.get("logits", output) if isinstance(output, Mapping) else output


def _as_tensor(values: Any) -> Tensor:
    try:
        return torch.as_tensor(values.to_numpy(np.float64, copy=True) if hasattr(values, "iloc") else dense(values))
    except (TypeError, ValueError):
        message = "fit returned a module, but the inputs are not all numbers. Return a function that encodes them."
        raise InputError(message, "fit") from None


def _moved(value: Any, like: Tensor) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(like.device, like.dtype if value.is_floating_point() else None)


def _as_array(value: Any, *, of_classes: bool = False) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = value.float() if value.dtype == torch.bfloat16 else value
    try:
        array = None if isinstance(value, tuple) else np.array(value.numpy() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        array = None
    if array is None or array.dtype.kind not in "biuf":
        found = "text" if array is not None and array.dtype.kind == "U" else f"a {type(value).__name__}"
        message = f"What fit returned gives {found}. It must give one array of probabilities or values."
        raise InputError(message, "fit")
    if of_classes and array.dtype.kind != "f" and array.ndim == 1:
        message = "What fit returned gives classes. It must give probabilities, a column for each of fold.classes."
        raise InputError(message, "fit")
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _are_probabilities(outputs: np.ndarray) -> bool:
    return bool(outputs.min(initial=0) >= -_ROUNDING and outputs.max(initial=0) <= 1 + _ROUNDING)


def _check_shape(outputs: np.ndarray, rows: int, trial: Trial) -> None:
    kind = trial.source.description.targets
    problem = f"For {counted(rows, 'row')}, what fit returned gives the shape {outputs.shape}"
    if outputs.shape[:1] != (rows,):
        raise InputError(f"{problem}. It must give one prediction for each row.", "fit")
    size, classes = outputs[0].size, kind.classes or ()
    if kind.task != "classification":
        if size != math.prod(kind.shape) and isinstance(trial.config.data.targets, str | list) and trial.metrics:
            raise InputError(f"{problem}, but the targets have {(rows, *kind.shape)}.", "fit")
    elif len(classes) == 2 and size == 1 and not kind.shape:
        if trial.scoring.positive != 1:
            raise InputError(
                f"{problem}, which may be the probability of either class. Give a column for each of "
                f"fold.classes: {listing(classes)}.",
                "fit",
            )
    elif classes and outputs.shape[1:2] != (len(classes),):
        raise InputError(f"{problem}. It must give a column for each of fold.classes: {listing(classes)}.", "fit")


def evaluation_of(fold: Fold, subset: Subset, rows: np.ndarray, outputs: np.ndarray, targets: Any) -> Evaluation:
    """The loss is the log loss, or the mean squared error."""
    if targets is None:
        return Evaluation(rows, outputs, None, {})
    scoring, weights = fold.trial.scoring, fold.row_weights(subset, rows)
    fold.seed(Purpose.METRICS, 0, subset)
    values = metric_values(
        scoring, shard_scores(scoring, outputs, targets, len(rows), weights), outputs, targets, weights
    )
    try:
        scored = read_scored_rows(scoring, outputs, targets, weights, "probabilities")
    except InputError:  # only the user's metrics know what the outputs mean
        return Evaluation(rows, outputs, targets, values)
    if scored.task == "regression":
        losses = np.nanmean(np.square(scored.estimates - scored.truth), axis=1)
    else:
        losses = log_loss(scored)
    loss = float(np.average(losses, weights=scored.own_weights)) if scored.own_weights.any() else None
    return Evaluation(rows, outputs, targets, {"loss": loss} | values)
