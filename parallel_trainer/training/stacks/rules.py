"""Ways to compute an operator for all members at once. Each takes the operator's arguments with a first axis added.

They are only candidates: how a kernel orders its additions depends on the shapes and the CPU, so `batching` tries each.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.support import private_api
from parallel_trainer.training.gradients.trace.program import Step, View, fastest, name_of, views_in

Way = Callable[..., Any]

_ATEN = torch.ops.aten
_NONE, _MEAN = 0, 1  # a loss's reductions
_TURN_BYTES = 128  # the most that a vectorised loop takes in one turn


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# One correctly rounded operation at most, so a vectorised loop and a scalar one agree. With or without a closing "_".
_EXACT = _names(
    "_to_copy abs add bitwise_and bitwise_not bitwise_or clamp clamp_max clamp_min clone copy div eq fill ge gt "
    "hardtanh hardtanh_backward le leaky_relu leaky_relu_backward logical_and logical_not logical_or lt masked_fill "
    "maximum minimum mul ne neg relu rsub sgn sign sub threshold_backward where zero"
)
_ELEMENTWISE = _names("elu_backward gelu gelu_backward log_sigmoid_backward silu_backward softplus_backward")
_ALONG_AXES = _names(
    "_log_softmax _log_softmax_backward_data _softmax _softmax_backward_data all amax amin any cat cumsum flip gather "
    "linalg_vector_norm max mean min scatter scatter_add select_backward slice_backward stack sum"
)


def candidates(step: Step) -> Iterator[Way]:
    name, operator = name_of(step.function), step.function
    if not name:
        return
    if _is_elementwise(step):
        yield functools.partial(_elementwise, fastest(operator))
    elif name in _ALONG_AXES:
        way = _along_axes(step)
        if way is not None:
            yield way
    elif name in _SUMMED and (name == "mse_loss" or _has_no_remainder(step.reads[:2])):
        yield functools.partial(_summed_loss, operator, _SUMMED[name])
    yield from _WAYS.get(name, ())


def _is_elementwise(step: Step) -> bool:
    name = name_of(step.function).removesuffix("_")
    if name in _EXACT and len(step.args) < 4 and not {"alpha", "rounding_mode"} & step.kwargs.keys():
        return True
    is_pointwise = torch.Tag.pointwise in step.function.tags or name in _ELEMENTWISE  # type: ignore[attr-defined]
    return is_pointwise and _has_no_remainder([*step.reads, *views_in(step.results)])


def _has_no_remainder(views: list[View]) -> bool:
    """A kernel leaves its last few elements to a scalar loop, whose `exp` or `tanh` rounds otherwise now and then."""
    first = views[0]
    alike = all((view.shape, view.strides) == (first.shape, first.strides) for view in views)
    count = math.prod(first.shape)
    return alike and first.extent == count and count % (_TURN_BYTES // min(4, first.dtype.itemsize)) == 0


def _elementwise(function: Way, *args: Any, **kwargs: Any) -> Any:
    rank = max(arg.ndim for arg in args if isinstance(arg, Tensor))
    if kwargs.get("memory_format") is not None:  # which is for one member's rank
        kwargs["memory_format"] = torch.contiguous_format
    return function(*(_of_rank(arg, rank) if isinstance(arg, Tensor) else arg for arg in args), **kwargs)


def _of_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.ndim == rank else tensor[(slice(None), *[None] * (rank - tensor.ndim))]


def _along_axes(step: Step) -> Way | None:
    function, arguments = fastest(step.function), private_api.schema_of(step.function).arguments
    names = [argument.name for argument in arguments if not argument.kwarg_only]
    found = [at for at, name in enumerate(names) if name in ("dim", "dims")]
    if not found:
        whole = getattr(torch, name_of(step.function))
        return (lambda x, **more: whole(x.reshape(len(x), -1), 1, **more)) if len(names) == 1 else None
    (at,) = found
    defaults = [argument.default_value for argument in arguments[len(step.args) : at + 1]]
    axes = [*step.args, *defaults][at]
    if axes is None or axes == []:
        axes = list(range(len(step.reads[0].shape)))
    shifted = axes + (axes >= 0) if isinstance(axes, int) else [axis + (axis >= 0) for axis in axes]

    def way(*args: Any, **kwargs: Any) -> Any:
        given = [*args, *defaults]
        given[at] = shifted
        if names[1] == "input_sizes":
            given[1] = [len(given[0]), *given[1]]
        return function(*given, **kwargs)

    return way


def _summed_loss(operator: Way, at: int, *args: Any) -> Tensor:
    """`at` is where the reduction stands among the arguments."""
    given = [*args, *[None] * (at - len(args))][:at]
    losses, reduction = _elementwise(operator, *given, _NONE), args[at] if len(args) > at else _MEAN
    return losses if reduction == _NONE else (torch.mean if reduction == _MEAN else torch.sum)(losses.flatten(1), 1)


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    return torch.baddbmm(_of_rank(bias, 3), left, right, **scales)


def _bmm(left: Tensor, right: Tensor) -> Tensor:
    return torch.bmm(left.flatten(0, 1), right.flatten(0, 1))


def _nll_loss_backward(
    gradient: Tensor, logs: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    gradient = _of_rank(gradient / total if reduction == _MEAN else gradient, 2).expand(target.shape)
    if weight is not None:
        gradient = gradient * weight.gather(1, target)
    rows = gradient.reshape(-1), logs.flatten(0, 1), target.reshape(-1)
    return _ATEN.nll_loss_backward.default(*rows, None, _NONE, ignored, total[0])


def _embedding(weight: Tensor, indices: Tensor, *settings: Any) -> Tensor:
    return weight.gather(1, indices.reshape(len(indices), -1, 1).expand(-1, -1, weight.shape[2]))


def _embedding_backward(gradient: Tensor, indices: Tensor, rows: int, padding: int, scaled: bool) -> Tensor:
    count = len(indices)
    shifted = indices.reshape(count, -1) + torch.arange(0, count * rows, rows)[:, None]
    found = _ATEN.embedding_dense_backward.default(gradient, shifted, count * rows, -1, scaled).view(count, rows, -1)
    if padding >= 0:
        found[:, padding] = 0
    return found


def _layer_norm(fused: bool, x: Tensor, shape: list[int], weight: Tensor, bias: Tensor, eps: float) -> Any:
    normed, mean, scale = torch.native_layer_norm(x, shape, None, None, eps)
    if weight is None:
        return normed, mean, scale
    weight, bias = _of_rank(weight, x.ndim), _of_rank(bias, x.ndim)
    return torch.addcmul(bias, normed, weight) if fused else normed.mul_(weight).add_(bias), mean, scale


def _as_channels(tensor: Tensor | None) -> Tensor | None:
    """Return the members' channels as one model's: from (members, channels) or (members, rows, channels, …)."""
    if tensor is None:
        return None
    return tensor.reshape(-1) if tensor.ndim == 2 else tensor.transpose(0, 1).flatten(1, 2).contiguous()


def _as_members(tensor: Tensor | None, count: int) -> Tensor | None:
    if tensor is None:
        return None
    return tensor.view(count, -1) if tensor.ndim == 1 else tensor.unflatten(1, (count, -1)).transpose(0, 1)


def _over_channels(operator: Way, *args: Any) -> Any:
    joined = [_as_channels(arg) if isinstance(arg, Tensor) else arg for arg in args]
    results = operator(*joined)
    if operator is torch.native_batch_norm and args[3] is not None and args[5]:
        for running, written in zip(args[3:5], joined[3:5], strict=True):
            running.copy_(_as_members(written, len(running)))
    return tuple(_as_members(result, len(args[0])) for result in results)


_SUMMED = {"mse_loss": 2, "binary_cross_entropy_with_logits": 4}
_WAYS: dict[str, tuple[Way, ...]] = {
    "mm": (torch.bmm,),
    "addmm": (_addmm,),
    "bmm": (_bmm,),
    "_assert_async": (lambda condition: private_api.assert_true(condition.all()),),
    "nll_loss_backward": (_nll_loss_backward,),
    "mse_loss_backward": (functools.partial(_elementwise, _ATEN.mse_loss_backward.default),),
    "embedding": (_embedding,),
    "embedding_dense_backward": (_embedding_backward,),
    "native_layer_norm": (functools.partial(_layer_norm, True), functools.partial(_layer_norm, False)),
    "batch_norm_update_stats": (functools.partial(_over_channels, torch.batch_norm_update_stats),),
    "native_batch_norm": (functools.partial(_over_channels, torch.native_batch_norm),),
    "native_batch_norm_backward": (functools.partial(_over_channels, _ATEN.native_batch_norm_backward.default),),
}
