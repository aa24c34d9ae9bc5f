"""Elementary functions, correctly rounded to float32.

Libraries agree on a float64 result but for its last bits, and those decide the rounding only next to a tie. So such
values, about one in a million, are computed again with mpmath. Float64 has only the functions of `elementary`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.exact.rules import NoExactForm, array, as_floats, rule
from parallel_trainer.support import elementary

_DOUBT = 2.0**-46  # how far a library may be off: 64 to 128 units in float64's last place
_BITS = 160


def rounded(
    fast: Callable[..., Tensor], slow: Callable[..., Any], wide: Callable[..., np.ndarray] | None = None
) -> Callable[..., Tensor]:
    """`fast` takes float64 tensors, which it may overwrite, and `slow` takes mpmath and numbers.

    `wide` is the function for float64 arrays, if there is one.
    """

    def function(*operands: Tensor) -> Tensor:
        if any(own.dtype == torch.float64 for own in operands):
            if wide is None:
                raise NoExactForm("float64 numbers")
            return torch.tensor(wide(*(array(own.double()) for own in operands)))
        estimate = fast(*(own.double() for own in operands))
        result, other = estimate.mul_(1 - _DOUBT).float(), estimate.mul_(1 + 2 * _DOUBT).float()
        if (doubtful := array(result) != array(other)).any():
            _settle(array(result), doubtful & ~np.isnan(array(result)), slow, operands)
        return result

    return function


def _settle(result: np.ndarray, doubtful: np.ndarray, slow: Callable[..., Any], operands: tuple[Tensor, ...]) -> None:
    import mpmath

    columns = [np.broadcast_to(array(own), result.shape)[doubtful] for own in operands]
    cases, places = np.unique(np.stack(columns, 1), axis=0, return_inverse=True)
    with mpmath.workprec(_BITS), np.errstate(over="ignore"):
        result[doubtful] = np.array([float(slow(mpmath, *case)) for case in cases.tolist()])[places.ravel()]


def _namesake(name: str, wide: Callable[..., np.ndarray] | None = None) -> Callable[..., Tensor]:
    return rule(name)(rounded(getattr(Tensor, f"{name}_"), lambda mp, x: getattr(mp, name)(x), wide))


def _wide_log1p(x: np.ndarray) -> np.ndarray:
    """The quotient makes up for what the sum rounds off."""
    with np.errstate(all="ignore"):
        return np.where((1 + x == 1) | (x == np.inf), x, elementary.log(1 + x) * (x / ((1 + x) - 1)))


def _wide_erfinv(x: Tensor) -> Tensor:
    """Torch's loses digits towards ±1."""
    return torch.where(x.abs() < 0.5, x.erfinv(), torch.special.ndtri((1 - x.abs()) / 2) * x.sign() * -math.sqrt(0.5))


exp, log, log1p = _namesake("exp", elementary.exp), _namesake("log", elementary.log), _namesake("log1p", _wide_log1p)
expm1, tanh, cos, erfc = map(_namesake, ("expm1", "tanh", "cos", "erfc"))
for _name in "sin tan asin acos atan sinh cosh asinh acosh atanh erf log10".split():
    _namesake(_name)
sigmoid = rounded(Tensor.sigmoid_, lambda mp, x: 1 / (1 + mp.exp(-x)), lambda x: 1 / (1 + elementary.exp(-x)))
rule("sigmoid")(sigmoid)
rule("exp2")(rounded(Tensor.exp2_, lambda mp, x: mp.power(2, x)))
rule("log2")(rounded(Tensor.log2_, lambda mp, x: mp.log(x, 2)))
rule("erfinv")(rounded(_wide_erfinv, lambda mp, x: mp.erfinv(x)))
rule("atan2")(rounded(torch.atan2, lambda mp, y, x: mp.atan2(y, x)))
_power = rounded(torch.pow, lambda mp, x, y: mp.power(x, y))


@rule("sqrt")
def sqrt(x: Tensor) -> Tensor:
    """NumPy uses the CPU's instruction. Torch may use MKL's approximation."""
    result = torch.empty_like(x := as_floats(x))
    with np.errstate(invalid="ignore"):
        np.sqrt(array(x), out=array(result))
    return result


@rule("rsqrt")
def rsqrt(x: Tensor) -> Tensor:
    return sqrt(x).reciprocal_()


_SIMPLE_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    0: torch.ones_like,
    1: torch.clone,
    2: lambda x: x * x,
    3: lambda x: (x * x).mul_(x),
    0.5: sqrt,
    -0.5: rsqrt,
    -1: torch.reciprocal,
    -2: lambda x: (x * x).reciprocal_(),
}


@rule("pow")
def power(base: Tensor | float, exponent: Tensor | float) -> Tensor:
    if isinstance(base, Tensor) and not isinstance(exponent, Tensor) and exponent in _SIMPLE_POWERS:
        return _SIMPLE_POWERS[exponent](as_floats(base))
    kind = torch.result_type(base, exponent)
    return _power(*(torch.as_tensor(own, dtype=kind) for own in (base, exponent)))
