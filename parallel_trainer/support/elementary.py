"""Elementary functions in float64 that have the same bits everywhere, which the C library's and NumPy's do not.

They are series, of nothing but sums, products and quotients, and are right to a few units in the last place.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# The natural logarithm of 2 in two parts, of which the first has few enough bits to be multiplied exactly.
_LOG_2_HIGH, _LOG_2_LOW = 0.6931471803691238, 1.9082149292705877e-10
_EXP_SERIES = [1 / math.factorial(n) for n in range(14)]
_ATANH_SERIES = [2 / (2 * n + 1) for n in range(11)]
_SINE_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(12)]
_BLOCK = 2**13  # values that stay in the cache


def _series(coefficients: Sequence[float], x: Any) -> Any:
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result += coefficient
        result *= x
    return result + coefficients[0]


def _in_blocks(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray | float) -> np.ndarray:
    result = np.array(x, np.float64, order="C")
    flat = result.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, len(flat), _BLOCK):
            flat[start : start + _BLOCK] = function(flat[start : start + _BLOCK])
    return result


def _exp(x: np.ndarray) -> np.ndarray:
    x = x.clip(-800, 800)
    doublings = np.rint(x / _LOG_2_HIGH)
    rest = x - doublings * _LOG_2_HIGH - doublings * _LOG_2_LOW
    return np.ldexp(_series(_EXP_SERIES, rest), doublings.astype(np.int32))


def _log(x: np.ndarray) -> np.ndarray:
    fraction, doublings = np.frexp(x)
    is_low = fraction < math.sqrt(0.5)
    fraction, doublings = fraction * (1 + is_low), doublings - is_low
    ratio = (fraction - 1) / (fraction + 1)
    logs = ratio * _series(_ATANH_SERIES, ratio * ratio) + doublings * _LOG_2_LOW + doublings * _LOG_2_HIGH
    return np.where((x > 0) & (x < np.inf), logs, np.log(x))


def exp(x: np.ndarray | float) -> np.ndarray:
    return _in_blocks(_exp, x)


def log(x: np.ndarray | float) -> np.ndarray:
    return _in_blocks(_log, x)


def half_cosine(share: float) -> float:
    """Return (1 + cos(π · share)) / 2, for a share from 0 to 1."""
    angle = math.pi / 2 * (1 - share)
    sine = angle * _series(_SINE_SERIES, angle * angle)
    return min(1.0, sine * sine)


def power(base: float, exponent: float) -> float:
    """Neither may be negative."""
    whole, fraction = divmod(exponent, 1)
    result = float(exp(log(base) * fraction)) if fraction else 1.0
    for bit in reversed(f"{int(whole):b}"):
        result, base = result * base if bit == "1" else result, base * base
    return result
