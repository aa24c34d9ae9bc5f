"""Checks that the model, the loss and the metrics take each other's values for what they are.

Where only one reading can be right, the config is corrected. Where several can, the trial is refused until it says
which. The same look shows what the outputs are, and on which axis those for tokens or pixels have their classes.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.checks.findings import Findings
from parallel_trainer.checks.rehearsal.data_flow import Call, DataFlow, Kind, Lineage
from parallel_trainer.checks.rehearsal.passes import PlainModel, Step, differing_terms
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.objectives.terms import totals_of
from parallel_trainer.runtime.arrays import row_blocks
from parallel_trainer.support.nested import map_leaves
from parallel_trainer.support.text import counted, listing
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.passes.forward import score
from parallel_trainer.training.passes.metrics import call_own_metric, takes_scored_rows
from parallel_trainer.training.types.shards import Shard, Subset

_TAKE_LOGITS = {"cross_entropy", "binary_cross_entropy_with_logits"}
_TAKE_CLASSES = _TAKE_LOGITS | {"nll_loss", "binary_cross_entropy", "multi_margin_loss", "ctc_loss"}
_TAKE_INDICES = {"one_hot", "gather", "take_along_dim", "scatter", "scatter_", "embedding", "index_select"}
_TAKE_NUMBERS = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "sub", "__rsub__"}
_TAKE_SIGNS = {"soft_margin_loss", "hinge_embedding_loss", "margin_ranking_loss", "cosine_embedding_loss"}
_TAKE_FLOATS = {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
_TAKE_ONLY_FLOATS = {"linear", "conv1d", "conv2d", "conv3d", "matmul", "batch_norm", "layer_norm", "view", "reshape"}
_SHAKES = 4
_PROBABILITIES = (Kind.SIGMOID, Kind.SOFTMAX)
_RETURNS = {
    Kind.LINEAR: "logits",
    Kind.LOG_SOFTMAX: "logits",  # a softmax turns both into the same probabilities
    Kind.SIGMOID: "probabilities",
    Kind.SOFTMAX: "probabilities",
    Kind.LOG_SIGMOID: "log_probabilities",
}


def watched_step(plain: PlainModel, shard: Shard, findings: Findings) -> Step:
    """Take a step, and check what its torch functions were given."""
    trial, flow, targets = plain.fold.trial, DataFlow(plain.module), []

    def mark(inputs: Any, target: Any) -> None:
        flow.mark(target, Lineage(Kind.TARGET, from_target=True))
        flow.mark(inputs, Lineage(from_inputs=True))
        for name, tensor in _raw_inputs(trial, inputs):
            flow.mark(tensor, Lineage(from_inputs=True, raw_input=name))
        targets.append(target)

    try:
        with flow:
            step = plain.step(shard, mark)
    except Exception as error:
        if error in flow.failures:
            _correct_types(trial, flow.failures[error], findings)
            _check_broadcast(flow.failures[error], len(shard.rows), "The loss", findings)
        raise
    for call in flow.calls:
        _check_broadcast(call, len(shard.rows), "The loss", findings)
        _check_domain(trial, call, findings)
    _check_class_indices(trial, flow.calls, findings)
    _check_task(trial, flow.calls, step.output, findings)
    _check_model(trial, flow, findings)
    if shard.subset != Subset.TRAINING:
        is_raw = trial.may_give_embeddings and not trial.metrics and not _fits_the_classes(trial, step.output)
        findings.returns = "raw" if is_raw else _returns(flow, step.output)
        if findings.returns is None and trial.config.model.returns is None:
            _check_shares(plain, shard, step.output, findings)
        _find_class_axis(trial, plain.module, step.output, targets[-1], findings)
        _check_metrics(plain, step.output, targets[-1], len(shard.rows), findings)
    return step


def _fits_the_classes(trial: Trial, output: Any) -> bool:
    width = trial.source.description.targets.outputs
    return isinstance(output, Tensor) and (width in output.shape[1:] or (width == 2 and output[0].numel() == 1))


def _returns(flow: DataFlow, output: Any) -> str | None:
    kind = flow.lineage(output).kind
    if kind in _RETURNS:
        return _RETURNS[kind]
    losses = {call.name for call in flow.calls if call.arguments[0][0] is output}
    return "probabilities" if "binary_cross_entropy" in losses else "logits" if losses & _TAKE_LOGITS else None


def _check_shares(plain: PlainModel, shard: Shard, output: Any, findings: Findings) -> None:
    """New logits may all lie from 0 to 1 by chance, so the weights are shaken to see whether they leave."""

    def is_in_range(values: Any) -> bool:
        return isinstance(values, Tensor) and not bool(((values < 0) | (values > 1)).any())

    if plain.fold.config.data.task == "regression" or not is_in_range(output):
        return
    parameters = [one for one in plain.module.parameters() if one.requires_grad and one.is_floating_point()]
    kept = [one.detach().clone() for one in parameters]
    try:
        for _ in range(_SHAKES):
            for one, own in zip(parameters, kept, strict=True):
                one.detach().copy_(own + 3 * torch.randn_like(own))
            seed = torch.get_rng_state()  # which each pass sets
            if not is_in_range(plain.outputs(shard)):
                findings.returns = "logits"
                return
            torch.set_rng_state(seed)
    finally:
        for one, own in zip(parameters, kept, strict=True):
            one.detach().copy_(own)
    findings.refuse(
        "The model's outputs stay from 0 to 1 whatever its weights, so they may be probabilities. Set model.returns "
        "to probabilities or, if they are not, to logits.",
        "model.returns",
    )


def _correct_types(trial: Trial, failed: Call, findings: Findings) -> None:
    """A call has failed. Give it an input in the type that was stored, or in the other, or the targets as floats."""
    stored = {entry.names[0]: entry.values.dtype for entry in getattr(trial.source, "inputs", ())}
    for tensor, lineage in failed.arguments:
        if lineage.raw_input and not tensor.is_floating_point():
            if failed.name not in _TAKE_INDICES | {"__getitem__"} and any(
                one.is_floating_point() for one, _ in failed.arguments
            ):
                _give_as(lineage.raw_input, "float", f"{failed.name} needs", findings)
        elif lineage.raw_input and failed.name not in _TAKE_ONLY_FLOATS:
            kind = "bool" if stored[lineage.raw_input] == np.bool_ else "integer"
            _give_as(lineage.raw_input, kind, f"{failed.name} needs", findings)
    if failed.name not in _TAKE_FLOATS or len(failed.arguments) < 2:
        return
    (output, _), (target, lineage) = failed.arguments[:2]
    if lineage.from_target and (not target.is_floating_point() or output.shape != target.shape):
        loss, targets = trial.config.loss, trial.source.description.targets
        if loss is None or loss.is_built_in:  # the user's code calls it where it likes
            if targets.classes == (0, 1) and not targets.shape and stored:
                findings.correct("data.encode_labels", False, f"{failed.name} is given the labels as floats")
        elif output.shape == target.shape or loss.targets == "like_output":
            findings.correct("loss.targets", "float", "The loss is binary, so it is given the targets as floats")
        else:
            findings.correct(
                "loss.targets",
                "like_output",
                "The loss is binary, so it is given the targets as floats of the output's shape",
            )


def _give_as(name: str, kind: str, reason: str, findings: Findings) -> None:
    words = {"float": "floats", "integer": "integers", "bool": "booleans"}
    findings.correct(f"data.input_types.{name}", kind, f'The model gets "{name}" as {words[kind]}, as {reason} it')


def _check_broadcast(call: Call, rows: int, culprit: str, findings: Findings) -> None:
    """Find (N, 1) against (N,), which compares every row with every other."""
    if rows < 2 or not (call.name.endswith("_loss") or (call.shape or ())[:2] == (rows, rows)):
        return
    operands = call.arguments[:2] if call.name.endswith("_loss") else call.arguments
    of_rows = [(tensor, lineage) for tensor, lineage in operands if lineage.from_inputs or lineage.from_target]
    for wide, made in of_rows:
        for narrow, other in of_rows:
            if wide.shape[:2] != (rows, 1) or narrow.ndim != wide.ndim - 1 or narrow.shape[:1] != (rows,):
                continue
            if call.name in _TAKE_CLASSES or not (made.from_inputs or other.from_inputs):
                continue
            is_bare = not (made.from_inputs and other.from_inputs)
            message = (
                f"{culprit} broadcasts the shape {tuple(wide.shape)} against {tuple(narrow.shape)} in {call.name}, so "
                f"each of {rows} rows is scored against every row's target. Give both one shape, as with squeeze(1). "
                "If all pairs are meant, write [None] on the second."
            )
            if is_bare or not made.gained_axis:
                findings.fault(message, "loss" if culprit == "The loss" else "metrics")


def _check_domain(trial: Trial, call: Call, findings: Findings) -> None:
    kind, (target, of_target) = call.arguments[0][1].kind, call.arguments[-1]
    if call.name in _TAKE_LOGITS and kind in _PROBABILITIES and trial.config.model.returns != "logits":
        findings.fault(
            f"The model ends in a {kind.name.lower()}, and {call.name} applies another, as it expects logits. "
            "Remove it from the model, or use a loss that takes probabilities.",
            "model",
        )
    elif call.name == "nll_loss" and kind in (Kind.LINEAR, *_PROBABILITIES):
        given = "logits" if kind == Kind.LINEAR else "probabilities"
        message = f"nll_loss expects log-probabilities, but is given {given}. End the model in a log_softmax."
        findings.fault(message, "model")
    elif call.name in _TAKE_SIGNS and bool((target == 0).any()):
        if of_target.kind == Kind.TARGET and trial.source.description.targets.classes == (-1, 1):
            findings.correct("data.encode_labels", False, f"{call.name} is given the labels -1 and 1 as they are")
        findings.fault(f"{call.name} expects targets of -1 and 1, but is given 0. Pass it 2 * target - 1.", "loss")


def _check_class_indices(trial: Trial, calls: list[Call], findings: Findings) -> None:
    """Find a loss that does arithmetic on class indices, which may have been written for the file's labels."""
    targets, data = trial.source.description.targets, trial.config.data
    if targets.task != "classification" or targets.shape or (trial.config.loss and trial.config.loss.name == "dice"):
        return
    if not calls or any(map(_takes_classes, calls)) or _only_compares(calls) or not data.encode_labels:
        return
    if targets.has_labels and isinstance(trial.source, ArraySource) and "data.encode_labels" not in trial.declared:
        findings.refuse(
            f"The loss computes with the targets, which may be the labels {listing(targets.classes or ())} or their "
            "indices from 0. For the labels, set data.task to regression or, if they are classes, data.encode_labels "
            "to false. For the indices, set data.encode_labels to true.",
            "data.targets",
        )
    elif trial.config.model.returns is None and any(map(_regresses, calls)):
        findings.fault(
            "The task was taken to be classification, where a single output is a logit, but the loss fits it to the "
            "class index as a number. Set data.task to regression or, for two classes, use a loss of logits.",
            "data.task",
        )


def _check_task(trial: Trial, calls: list[Call], output: Any, findings: Findings) -> None:
    """Check that the loss and the outputs fit the task, by which metrics and predictions go."""
    targets, losses = trial.source.description.targets, {call.name for call in calls} & _TAKE_CLASSES
    if targets.task == "regression":
        are_classes = targets.values is not None and not targets.shape and np.isin(targets.values, (0, 1)).all()
        of_logits = {call.name for call in calls if call.arguments[0][0] is output} & _TAKE_LOGITS
        if losses and are_classes and "data.task" not in trial.declared:
            reason = f"The targets are 0 and 1, and the loss is {listing(sorted(losses))}, so they are classes"
            findings.correct("data.task", "classification", reason)
        elif of_logits and any(metric.is_built_in for metric, _ in trial.metrics):
            findings.fault(
                f"The task is regression, but {listing(sorted(of_logits))} takes the outputs as logits, which the "
                "metrics compare with the targets as they are. Set data.task to classification or multilabel, or "
                "metrics to your own.",
                "data.task",
            )
    elif targets.classes and not targets.shape and isinstance(output, Tensor) and output.ndim == 2:
        width, classes = output.shape[1], len(targets.classes)
        is_embedding = calls and width > classes and (trial.new_loss or not any(map(_takes_classes, calls)))
        if trial.config.model.returns == "raw" or (trial.may_give_embeddings and not trial.metrics):
            return
        if (width < classes and (width, classes) != (1, 2)) or (is_embedding and trial.config.model.returns is None):
            findings.fault(
                f"The model gives {counted(width, 'output')} for {classes} classes, so the labels and probabilities "
                "that are made of them would be wrong. If they are ordinal logits or an embedding, set model.returns "
                "to raw, and metrics to your own or to []: predictions are then the outputs as they are.",
                "model",
            )


def _takes_classes(call: Call) -> bool:
    is_index = call.name == "__getitem__" and any(lineage.kind == Kind.TARGET for _, lineage in call.arguments[1:])
    return is_index or call.name in _TAKE_CLASSES | _TAKE_INDICES


def _only_compares(calls: list[Call]) -> bool:
    """As a contrastive loss does, to which labels and their indices are all one."""
    return any(call.name in ("eq", "ne", "__eq__", "__ne__") and len(call.arguments) == 2 for call in calls)


def _regresses(call: Call) -> bool:
    return call.name in _TAKE_NUMBERS and {lineage.kind for _, lineage in call.arguments} == {Kind.LINEAR, Kind.TARGET}


def _raw_inputs(trial: Trial, inputs: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the inputs that are stored as booleans or integers, whatever type the model gets them in."""
    if not isinstance(trial.source, ArraySource) or trial.config.data.collate or trial.config.model.is_built_in:
        return
    tensors = inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple) else [inputs]
    for entry, tensor in zip(trial.source.inputs, tensors, strict=False):
        if entry.values.dtype.kind in "biu":
            yield entry.names[0], tensor


def _check_model(trial: Trial, flow: DataFlow, findings: Findings) -> None:
    is_scaled = trial.config.data.normalize != "none"
    for entry in getattr(trial.source, "inputs", ()):
        name, uses, is_bool = entry.names[0], flow.uses.get(entry.names[0], set()), entry.values.dtype == np.bool_
        if entry.is_float and is_bool and "mask" in uses:
            _give_as(name, "bool", "the attention, which would add floats to its scores, needs", findings)
        elif entry.is_float and is_scaled and "indices" in uses:
            _give_as(name, "integer", "it makes indices of", findings)
        elif entry.type == "integer" and is_scaled and uses == {"numbers"} and _is_a_quantity(entry.values):
            _give_as(name, "float", "data.normalize is to scale", findings)
    if flow.stray_parameters:
        stray = [tuple(tensor.shape) for tensor in flow.stray_parameters.values()]
        findings.fault(
            f"The forward pass uses {counted(stray, 'parameter')} ({listing(stray)}) that model.parameters() lacks, "
            "and so no optimizer trains and no file holds. Keep layers in an nn.ModuleList, and make them in __init__; "
            "or call requires_grad_(False) on what is meant to stay as it is.",
            "model",
        )


def _is_a_quantity(values: np.ndarray) -> bool:
    """Single numbers may be lengths, and zeros and ones a mask."""
    return values.ndim > 1 and np.abs(values[next(row_blocks(values))]).max() > 1


def _check_metrics(plain: PlainModel, output: Any, target: Any, rows: int, findings: Findings) -> None:
    trial = plain.fold.trial
    for metric, function in trial.metrics:
        if metric.is_built_in or takes_scored_rows(trial.scoring, metric, function):
            continue
        flow = DataFlow(plain.module)
        with suppress(Exception), flow:  # so few rows may leave a metric undefined
            flow.mark(output, Lineage(from_inputs=True))
            flow.mark(target, Lineage(from_target=True))
            call_own_metric(trial.scoring, metric, function, *map_leaves(Tensor.clone, (output, target)))
        for call in flow.calls:
            _check_broadcast(call, rows, f"The metric {metric.title}", findings)


def _find_class_axis(trial: Trial, model: nn.Module, output: Any, target: Any, findings: Findings) -> None:
    config = trial.config
    if config.data.task != "classification" or config.sequences or config.model.class_axis:
        return
    if not (isinstance(output, Tensor) and isinstance(target, Tensor) and output.ndim > 2):
        return
    axes = [axis for axis in (1, -1) if output.shape == target.shape or output.select(axis, 0).shape == target.shape]
    if len(axes) > 1:
        if config.loss is not None and config.loss.is_built_in and config.loss.name != "model":
            axes = [1]
        else:
            axes = [axis for axis in axes if _takes_softmax_along(axis, trial, model, output, target)] or axes
    if len(axes) == 1:
        findings.class_axis = axes[0]
    elif axes and output.shape != target.shape:
        message = f"Outputs of shape {tuple(output.shape[1:])} may have their classes first or last."
        findings.refuse(f"{message} Set model.class_axis to 1 or to -1.", "model.class_axis")


def _takes_softmax_along(axis: int, trial: Trial, model: nn.Module, output: Tensor, target: Tensor) -> bool:
    """A softmax does not change when the same is added to all its inputs."""
    with suppress(Exception):
        shifted = output + torch.randn_like(output.narrow(axis, 0, 1))
        before, after = (
            totals_of(score(trial, model, one, target.clone(), len(one), None, Subset.HELD_OUT))
            for one in (output, shifted)
        )
        return not differing_terms(before, after)
    return False
