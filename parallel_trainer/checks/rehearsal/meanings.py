"""Checks that the model, the loss and the metrics take each other's values for what they are.

`DataFlow` follows the outputs and the targets through the torch functions that the user's code calls. That also shows
what the outputs are, and on which axis those for tokens or pixels have their classes.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from parallel_trainer.checks.findings import Findings
from parallel_trainer.checks.rehearsal.passes import PlainModel, Step, differing_terms
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.objectives.terms import totals_of
from parallel_trainer.support.nested import leaves, map_leaves
from parallel_trainer.support.text import counted, listing
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.passes.forward import score
from parallel_trainer.training.passes.metrics import call_own_metric, takes_scored_rows
from parallel_trainer.training.types.shards import Shard, Subset


class Kind(Enum):
    """The last operation that gave a tensor its meaning."""

    LINEAR = auto()
    SIGMOID = auto()
    SOFTMAX = auto()
    LOG_SIGMOID = auto()
    LOG_SOFTMAX = auto()
    TARGET = auto()  # the target itself


@dataclass(frozen=True)
class Lineage:
    kind: Kind | None = None
    from_inputs: bool = False
    from_target: bool = False
    gained_axis: bool = False  # in the operation that made it
    raw_input: str | None = None  # the name of the input of integers or booleans that it still is


class Call(NamedTuple):
    """A call that took something derived from the target."""

    name: str
    arguments: list[tuple[Tensor, Lineage]]
    shape: tuple[int, ...] | None  # of the result


_MADE_BY = {
    **dict.fromkeys(("linear", "bilinear", "conv1d", "conv2d", "conv3d", "conv_transpose2d"), Kind.LINEAR),
    **dict.fromkeys(("sigmoid", "sigmoid_", "special_expit"), Kind.SIGMOID),
    **dict.fromkeys(("softmax", "special_softmax"), Kind.SOFTMAX),
    **dict.fromkeys(("log_softmax", "special_log_softmax"), Kind.LOG_SOFTMAX),
    "log_sigmoid": Kind.LOG_SIGMOID,
}
_CONVERTED_BY = {
    ("log", Kind.SIGMOID): Kind.LOG_SIGMOID,
    ("log", Kind.SOFTMAX): Kind.LOG_SOFTMAX,
    ("exp", Kind.LOG_SIGMOID): Kind.SIGMOID,
    ("exp", Kind.LOG_SOFTMAX): Kind.SOFTMAX,
}
_KEPT_BY = {
    *("expand", "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze"),
    *("permute", "transpose", "movedim", "t", "contiguous", "clone", "detach", "__getitem__", "cat", "stack"),
    *("to", "type", "type_as", "float", "double", "long", "cpu", "mean", "interpolate"),
}
_ATTENTION = {"multi_head_attention_forward", "scaled_dot_product_attention"}
_CLIPS = {"clamp", "clip", "clamp_min", "clamp_max"}
_TAKE_AS_NUMBERS = {"to", "type", "type_as", "float", "double", "cat", "stack", "add", "sub", "mul", "div"}


class DataFlow(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        self.calls: list[Call] = []
        self.floated_inputs: set[str] = set()  # inputs of whole numbers that were turned into floats
        self.float_masks: set[str] = set()  # inputs of booleans that reached attention as floats
        self.stray_parameters: dict[int, Tensor] = {}  # trainable, but not the model's
        self._parameters = {id(parameter) for parameter in model.parameters()}
        self._known: dict[int, tuple[Tensor, Lineage]] = {}  # holds each tensor, so that its id stays its own

    def mark(self, value: Any, lineage: Lineage) -> None:
        for tensor in _tensors(value):
            self._known[id(tensor)] = tensor, lineage

    def lineage(self, tensor: Any) -> Lineage:
        return self._known.get(id(tensor), (None, Lineage()))[1]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        arguments = [(tensor, self.lineage(tensor)) for tensor in _tensors((args, kwargs))]
        if not arguments or name in ("__get__", "__set__"):
            return result
        for tensor, _ in arguments:
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad and id(tensor) not in self._parameters:
                self.stray_parameters[id(tensor)] = tensor
        if any(lineage.from_target for _, lineage in arguments):
            self.calls.append(Call(name, arguments, tuple(result.shape) if isinstance(result, Tensor) else None))
        for tensor in _tensors(result):
            self.mark(tensor, self._derived(name, arguments, tensor))
        return result

    def _derived(self, name: str, arguments: list[tuple[Tensor, Lineage]], result: Tensor) -> Lineage:
        if name in ("to", "type_as", "view_as", "reshape_as"):  # a second tensor gives only its type or its shape
            arguments = arguments[:1]
        first, lineages = arguments[0], [lineage for _, lineage in arguments]
        integers = {own.raw_input for tensor, own in arguments if own.raw_input and not tensor.is_floating_point()}
        if name in _ATTENTION:
            self.float_masks |= {own.raw_input for _, own in arguments[3:] if own.raw_input}
        if result.is_floating_point() and name.strip("_") in _TAKE_AS_NUMBERS:
            self.floated_inputs |= integers
        lineage = Lineage(
            _kind(name, lineages),
            any(lineage.from_inputs for lineage in lineages),
            any(lineage.from_target for lineage in lineages),
            name in _KEPT_BY and result.ndim > first[0].ndim,
        )
        is_same = name in _KEPT_BY and result.dtype == first[0].dtype
        return replace(lineage, raw_input=first[1].raw_input) if is_same else lineage


def _kind(name: str, arguments: list[Lineage]) -> Kind | None:
    first = arguments[0].kind
    if name in ("cat", "stack") and any(other.kind != first for other in arguments):
        return None
    if name in _KEPT_BY or (name in _CLIPS and first in (Kind.SIGMOID, Kind.SOFTMAX)):
        return first
    return _MADE_BY.get(name) or (first and _CONVERTED_BY.get((name, first)))


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor) and not leaf.is_nested]


_TAKE_LOGITS = {"cross_entropy", "binary_cross_entropy_with_logits"}
_TAKE_CLASSES = _TAKE_LOGITS | {"nll_loss", "binary_cross_entropy", "multi_margin_loss", "ctc_loss"}
_TAKE_INDICES = {"one_hot", "gather", "take_along_dim", "scatter", "scatter_", "embedding", "index_select"}
_TAKE_NUMBERS = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "sub", "__rsub__"}
_TAKE_SIGNS = {"soft_margin_loss", "hinge_embedding_loss", "margin_ranking_loss", "cosine_embedding_loss"}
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

    with flow:
        step = plain.step(shard, mark)
    for call in flow.calls:
        _check_broadcast(call, len(shard.rows), "The loss", findings)
        _check_domain(trial, call, findings)
    _check_class_indices(trial, flow.calls, findings)
    _check_task(trial, flow.calls, step.output, findings)
    _check_model(flow, findings)
    if shard.subset != Subset.TRAINING:
        is_raw = trial.may_give_embeddings and not trial.metrics and not _fits_the_classes(trial, step.output)
        findings.returns = "raw" if is_raw else _returns(flow, step.output)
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
    return "probabilities" if "binary_cross_entropy" in losses else None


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
            if is_bare and not made.gained_axis and culprit == "The loss":
                findings.refuse(message, "loss")
            elif is_bare or not made.gained_axis:
                findings.warn(message)


def _check_domain(trial: Trial, call: Call, findings: Findings) -> None:
    kind, (target, _) = call.arguments[0][1].kind, call.arguments[-1]
    if call.name in _TAKE_LOGITS and kind in _PROBABILITIES and trial.config.model.returns != "logits":
        findings.warn(
            f"The model ends in a {kind.name.lower()}, and {call.name} applies another, as it expects logits. "
            "Remove it from the model, or use a loss that takes probabilities."
        )
    elif call.name == "nll_loss" and kind in (Kind.LINEAR, *_PROBABILITIES):
        given = "logits" if kind == Kind.LINEAR else "probabilities"
        findings.warn(f"nll_loss expects log-probabilities, but is given {given}. End the model in a log_softmax.")
    elif call.name in _TAKE_SIGNS and bool((target == 0).any()):
        findings.warn(
            f"{call.name} expects targets of -1 and 1, but is given 0. Pass it 2 * target - 1 or, if the labels are "
            "-1 and 1, set data.encode_labels to false."
        )


def _check_class_indices(trial: Trial, calls: list[Call], findings: Findings) -> None:
    """Warn of a loss that does arithmetic on class indices, as if they were the file's labels."""
    targets, data = trial.source.description.targets, trial.config.data
    if targets.task != "classification" or targets.shape or (trial.config.loss and trial.config.loss.name == "dice"):
        return
    if not calls or any(map(_takes_classes, calls)) or _only_compares(calls):
        return
    is_declared = "encode_labels" in data.model_fields_set
    if targets.has_labels and isinstance(trial.source, ArraySource) and not is_declared:
        findings.warn(
            f"The labels {listing(targets.classes or ())} were taken as classes, so the loss is given their indices, "
            "from 0. To give it the labels themselves, set data.encode_labels to false, or data.task to regression. "
            "If it expects indices, set data.encode_labels to true."
        )
    elif data.encode_labels and trial.config.model.returns is None and any(map(_regresses, calls)):
        findings.warn(
            "The task was taken to be classification, where a single output is a logit, but the loss fits it to the "
            "class index as a number. Set data.task to regression or, for two classes, use a loss of logits."
        )


def _check_task(trial: Trial, calls: list[Call], output: Any, findings: Findings) -> None:
    """Warn if the loss and the outputs do not fit the task, by which metrics and predictions go."""
    targets, losses = trial.source.description.targets, {call.name for call in calls} & _TAKE_CLASSES
    if targets.task == "regression":
        are_classes = targets.values is not None and not targets.shape and np.isin(targets.values, (0, 1)).all()
        of_logits = {call.name for call in calls if call.arguments[0][0] is output} & _TAKE_LOGITS
        if losses and are_classes:
            findings.warn(
                f"The task is regression, but the targets are 0 and 1, and the loss is {listing(sorted(losses))}. So "
                "metrics and predictions are of the raw outputs. Set data.task to classification."
            )
        elif of_logits and any(metric.is_built_in for metric, _ in trial.metrics):
            findings.warn(
                f"The task is regression, but {listing(sorted(of_logits))} takes the outputs as logits, which the "
                "metrics compare with the targets as they are. Set data.task to classification or multilabel, or "
                "metrics to your own."
            )
    elif targets.classes and not targets.shape and isinstance(output, Tensor) and output.ndim == 2:
        width, classes = output.shape[1], len(targets.classes)
        is_embedding = calls and width > classes and (trial.new_loss or not any(map(_takes_classes, calls)))
        if trial.config.model.returns == "raw" or (trial.may_give_embeddings and not trial.metrics):
            return
        if (width < classes and (width, classes) != (1, 2)) or is_embedding:
            findings.warn(
                f"The model gives {counted(width, 'output')} for {classes} classes, so the labels and probabilities "
                "that are made of them are wrong. If they are ordinal logits or an embedding, set model.returns "
                "to raw, and metrics to your own or to []: predictions are then the outputs as they are."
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
    """Yield the booleans that became floats, and the integers that `data.normalize` skips, but no lengths."""
    if not isinstance(trial.source, ArraySource) or trial.config.data.collate:
        return
    tensors = inputs.values() if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple) else [inputs]
    for entry, tensor in zip(trial.source.inputs, tensors, strict=False):
        is_skipped = entry.type == "integer" and trial.config.data.normalize != "none" and math.prod(entry.shape) > 1
        if (is_skipped and tensor.abs().max() > 1) or (entry.is_float and entry.values.dtype == bool):
            yield entry.names[0], tensor


def _check_model(flow: DataFlow, findings: Findings) -> None:
    for name in sorted(flow.floated_inputs):
        findings.warn(
            f'"{name}" holds whole numbers, which data.normalize leaves as they are, but the model uses them as '
            f"floats. To have them scaled, set data.input_types to {{{name}: float}}."
        )
    for name in sorted(flow.float_masks):
        findings.warn(
            f'The booleans of "{name}" reach the attention as floats, which are added to its scores and mask nothing. '
            f"Set data.input_types to {{{name}: bool}}."
        )
    if flow.stray_parameters:
        stray = [tuple(tensor.shape) for tensor in flow.stray_parameters.values()]
        findings.warn(
            f"The forward pass uses {counted(stray, 'parameter')} ({listing(stray)}) that model.parameters() lacks, "
            "and so no optimizer trains and no file holds. Keep layers in an nn.ModuleList, and make them in __init__."
        )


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
        findings.warn(
            f"Outputs of shape {tuple(output.shape[1:])} may have their classes first or last. Metrics and "
            "predictions take them to be first. Set model.class_axis to 1, or else to -1."
        )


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
