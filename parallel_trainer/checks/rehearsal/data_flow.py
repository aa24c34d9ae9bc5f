"""Follows the inputs, the outputs and the targets through the torch functions that the user's code calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from parallel_trainer.support.nested import leaves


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
    raw_input: str | None = None  # the name of the input, stored as integers or booleans, that it still is


class Call(NamedTuple):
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
_CASTS = {"to", "type", "long", "int"}
_TAKE_AS_INDICES = {"embedding", "embedding_bag", "one_hot", "gather", "index_select", "eq", "ne"}
_CLIPS = {"clamp", "clip", "clamp_min", "clamp_max"}
_TAKE_AS_NUMBERS = {"to", "type", "type_as", "float", "double", "cat", "stack", "add", "sub", "mul", "div"}


Use = Literal["numbers", "indices", "mask"]


class DataFlow(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        self.calls: list[Call] = []  # that took something derived from the target
        self.failures: dict[Exception, Call] = {}
        self.uses: dict[str, set[Use]] = {}  # of each raw input
        self.stray_parameters: dict[int, Tensor] = {}  # trainable, but not the model's
        self._parameters = {id(parameter) for parameter in model.parameters()}
        self._known: dict[int, tuple[Tensor, Lineage]] = {}  # holds each tensor, so that its id stays its own

    def mark(self, value: Any, lineage: Lineage) -> None:
        for tensor in tensors_in(value):
            self._known[id(tensor)] = tensor, lineage

    def lineage(self, tensor: Any) -> Lineage:
        return self._known.get(id(tensor), (None, Lineage()))[1]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        arguments = [(tensor, self.lineage(tensor)) for tensor in tensors_in((args, kwargs))]
        try:
            result = function(*args, **kwargs or {})
        except Exception as error:
            self.failures[error] = Call(name, arguments, None)
            raise
        if not arguments or name in ("__get__", "__set__"):
            return result
        for tensor, _ in arguments:
            is_trained = isinstance(tensor, nn.Parameter) and tensor.requires_grad and torch.is_grad_enabled()
            if is_trained and id(tensor) not in self._parameters and getattr(result, "requires_grad", True):
                self.stray_parameters[id(tensor)] = tensor
        if any(lineage.from_target for _, lineage in arguments):
            self.calls.append(Call(name, arguments, tuple(result.shape) if isinstance(result, Tensor) else None))
        for tensor in tensors_in(result):
            self.mark(tensor, self._derived(name, arguments, tensor))
        return result

    def _derived(self, name: str, arguments: list[tuple[Tensor, Lineage]], result: Tensor) -> Lineage:
        if name in ("to", "type_as", "view_as", "reshape_as"):  # a second tensor gives only its type or its shape
            arguments = arguments[:1]
        first, lineages = arguments[0], [lineage for _, lineage in arguments]
        for at, (tensor, own) in enumerate(arguments):
            if own.raw_input and (use := _use(name.strip("_"), at, tensor, result)):
                self.uses.setdefault(own.raw_input, set()).add(use)
        lineage = Lineage(
            _kind(name, lineages),
            any(lineage.from_inputs for lineage in lineages),
            any(lineage.from_target for lineage in lineages),
            name in _KEPT_BY and result.ndim > first[0].ndim,
        )
        is_same = name in _KEPT_BY and result.dtype == first[0].dtype
        return replace(lineage, raw_input=first[1].raw_input) if is_same else lineage


def _use(name: str, place: int, given: Tensor, result: Tensor) -> Use | None:
    """Say what a call takes an input for, where that is not what its type is."""
    if given.is_floating_point():
        if name in _ATTENTION and place >= 3:
            return "mask"
        return "indices" if name in _CASTS and result.dtype in (torch.int32, torch.int64) else None
    if name in _TAKE_AS_NUMBERS and result.is_floating_point():
        return "numbers"
    return "indices" if name in _TAKE_AS_INDICES or (name == "getitem" and place) else None


def _kind(name: str, arguments: list[Lineage]) -> Kind | None:
    first = arguments[0].kind
    if name in ("cat", "stack") and any(other.kind != first for other in arguments):
        return None
    if name in _KEPT_BY or (name in _CLIPS and first in (Kind.SIGMOID, Kind.SOFTMAX)):
        return first
    return _MADE_BY.get(name) or (first and _CONVERTED_BY.get((name, first)))


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor) and not leaf.is_nested]
