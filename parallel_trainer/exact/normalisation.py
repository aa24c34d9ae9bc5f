"""The normalisation layers. They differ only in the axes over which they take a mean and a variance."""

from collections.abc import Sequence

from torch import Tensor

from parallel_trainer.exact.functions import rsqrt
from parallel_trainer.exact.rules import rule
from parallel_trainer.exact.sums import count, mean, norm, total

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return `x` less its mean, that mean, and the biased variance."""
    centred = x - (centre := mean(x, axes, True))
    return centred, centre, mean(centred * centred, axes, True)


def _scale_and_shift(normed: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    normed = normed if weight is None else normed.mul_(weight)
    return normed if bias is None else normed.add_(bias)


def _through_moments(gradient: Tensor, normed: Tensor, scale: Tensor, axes: Sequence[int]) -> Tensor:
    slope = mean(gradient * normed, axes, True)
    return (gradient - mean(gradient, axes, True)).sub_(normed * slope).mul_(scale)


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


def _but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _optional(values: Tensor | None, x: Tensor) -> Tensor | None:
    return None if values is None else _by_channel(values, x)


@rule("native_layer_norm")
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    if list(x.shape[-len(shape) :]) != list(shape):
        raise RuntimeError(f"LayerNorm has the shape {list(shape)}, but its input has {list(x.shape)}.")
    centred, centre, variance = _moments(x.contiguous(), range(-len(shape), 0))
    scale = rsqrt(variance.add_(eps))
    return _scale_and_shift(centred.mul_(scale), weight, bias), centre, scale


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    centre: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    normed, inner = (x - centre).mul_(scale), gradient if weight is None else gradient * weight
    return (
        _through_moments(inner, normed, scale, range(-len(shape), 0)) if wanted[0] else None,
        total((gradient * normed).reshape(-1, *shape), 0) if wanted[1] else None,
        total(gradient.reshape(-1, *shape), 0) if wanted[2] else None,
    )


def _batch_moments(
    x: Tensor, running_mean: Tensor | None, running_variance: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor, Tensor]:
    centred, centre, variance = _moments(x, _but_channels(x))
    centre, variance, values = centre.view(-1), variance.view(-1), count(x, _but_channels(x))
    if running_mean is not None:
        running_mean.mul_(1 - momentum).add_(centre * momentum)
    if running_variance is not None:
        running_variance.mul_(1 - momentum).add_(variance * (momentum * values / max(1, values - 1)))
    return centred, centre, variance


rule("batch_norm_update_stats")(lambda *args: _batch_moments(*args)[1:])


@rule("native_batch_norm")
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    is_training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    if is_training:
        centred, centre, variance = _batch_moments(x, running_mean, running_variance, momentum)
    else:
        centred, centre, variance = x - _by_channel(running_mean, x), x.new_empty(0), running_variance
    scale = rsqrt(variance + eps)
    result = _scale_and_shift(centred, _by_channel(scale if weight is None else scale * weight, x), _optional(bias, x))
    return result, centre, scale if is_training else x.new_empty(0)


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    centre: Tensor,
    scale: Tensor,
    is_training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Gradients:
    if not is_training:
        centre, scale = running_mean, rsqrt(running_variance + eps)
    axes, centred = _but_channels(x), x - _by_channel(centre, x)
    of_weight, of_bias, of_input = total(gradient * centred, axes).mul_(scale), total(gradient, axes), None
    if wanted[0]:
        if is_training:
            slope, offset = (_by_channel(own / count(x, axes), x) for own in (of_weight * scale, of_bias))
            gradient = (gradient - offset).sub_(centred.mul_(slope))
        of_input = gradient * _by_channel(scale if weight is None else scale * weight, x)
    return of_input, of_weight if wanted[1] else None, of_bias if wanted[2] else None


def _but(x: Tensor, kept: int) -> list[int]:
    return [axis for axis in range(x.ndim) if axis != kept]


@rule("_weight_norm_interface")
def _weight_norm(direction: Tensor, length: Tensor, axis: int = 0) -> tuple[Tensor, Tensor]:
    norms = norm(direction, 2, _but(direction, axis), True) if direction.ndim > 1 else direction.abs()
    return direction * (length / norms), norms


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(
    gradient: Tensor, direction: Tensor, length: Tensor, norms: Tensor, axis: int
) -> tuple[Tensor, Tensor]:
    along = gradient * (unit := direction / norms)
    along = total(along, _but(direction, axis), True) if direction.ndim > 1 else along
    return (gradient - unit * along) * (length / norms), along
