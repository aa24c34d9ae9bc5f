"""Matrix products that are exact, so that no kernel's order of additions can matter.

Each row of the left operand and each column of the right one is rounded onto a binary grid, about 26 bits below its
Euclidean norm. By the Cauchy-Schwarz inequality, no partial sum of a result then needs more than float64's 53 bits, so
the ordinary kernel makes no error.

The grid costs about as much accuracy as float32's own additions would, unless large elements meet only small ones, or
the sums are very long. Both show as a row of results far below its operands' norms. Such a row is computed from as
many pieces, each on a finer grid, as it takes to lose nothing.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.exact.arithmetic import times
from parallel_trainer.exact.functions import sqrt
from parallel_trainer.exact.rules import NoExactForm, array, rule
from parallel_trainer.exact.sums import total

_BITS = 27, 26  # of the two operands
_HEADROOM = 2.0247  # a power of two below this many norms is above the norm, also once the elements are rounded
_DOUBT = 1e-6  # far more than the order of a sum of squares can change
_EXPONENT = 0x7FF << 52
_LEAST_SHARE = 2.0**-9  # that a row's largest result must have, of its operands' scales
_SAMPLE = 32  # of a row's results, among which a large one is nearly always found


def _as_they_are(results: Tensor, of_rows: Tensor, of_columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return results.abs(), of_rows, of_columns[..., : results.shape[-1]]


@dataclass(frozen=True)
class Reach:
    """The elements of an operand that one result uses: all along `axes`, at up to `places` places of the last axis."""

    axes: Sequence[int]
    places: int = 0  # none: the last axis is like any other

    def norms(self, squares: Tensor, add: Callable[..., Tensor]) -> np.ndarray:
        """Return the largest that their norm can be."""
        sums = add(squares, self.axes, True)
        return np.sqrt(array(sums.amax(-1, True).mul_(self.places) if self.places else sums))


@dataclass(frozen=True)
class Bilinear:
    """A function each of whose results is a sum of products, of one element from each operand.

    `as_matrices` arranges the results' magnitudes and both operands' scales like a matrix product's:
    (…, rows, columns), (…, rows, 1), (…, 1, columns).
    """

    function: Callable[[Tensor, Tensor], Tensor]
    reaches: tuple[Reach, Reach]
    as_matrices: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]] = _as_they_are

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        return self.by(b)(a)

    def by(self, b: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function of the left operand alone. The right one is rounded once."""
        if b.dtype != torch.float32:
            raise NoExactForm("float64 numbers")
        right, of_right = _on_grid(b.double(), self.reaches[1], _BITS[1])

        def multiply(a: Tensor) -> Tensor:
            left, of_left = _on_grid(a.double(), self.reaches[0], _BITS[0])
            result = self.function(left, right)
            tries = (self._is_accurate(own, of_left, of_right) for own in (result[..., :_SAMPLE], result))
            if not any((rows := own).all() for own in tries):
                kept = torch.from_numpy(rows).view(*rows.shape, *[1] * (result.ndim - rows.ndim))
                result = torch.where(kept, result, self._in_pieces(a.double(), b.double()))
            return result.float().add_(0.0)  # a kernel may give 0 or -0

        return multiply

    def _is_accurate(self, results: Tensor, of_left: Tensor, of_right: Tensor) -> np.ndarray:
        sizes, of_rows, of_columns = self.as_matrices(results, of_left, of_right)
        return array(sizes.div_(of_columns + 1e-300).amax(-1, True)) >= array(of_rows) * _LEAST_SHARE

    def _in_pieces(self, a: Tensor, b: Tensor) -> Tensor:
        pieces = map(_pieces, (a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)), self.reaches, _BITS)
        result = functools.reduce(Tensor.add_, itertools.starmap(self.function, itertools.product(*pieces)))
        if all(np.isfinite(array(own)).all() for own in (a, b)):
            return result
        plain = self.function(a, b)  # which of its results are infinite or NaN does not follow the order
        return torch.where(plain.isfinite(), result, plain)


def _on_grid(x: Tensor, reach: Reach, bits: int) -> tuple[Tensor, Tensor]:
    """Round float64 in place, to multiples of its scale over 2**bits. The scale is a power of two above the norm."""
    squares = x * x
    norms = reach.norms(squares, torch.sum)
    scale = _power_of_two_below(norms * (_HEADROOM - _DOUBT))
    if (scale != _power_of_two_below(norms * (_HEADROOM + _DOUBT))).any():
        scale = _power_of_two_below(reach.norms(squares, total) * _HEADROOM)
    shift = torch.from_numpy(scale * (1.5 * 2.0 ** (52 - bits)))  # adding it rounds off the low bits
    return x.add_(shift).sub_(shift), torch.from_numpy(scale)


def _power_of_two_below(x: np.ndarray) -> np.ndarray:
    return (x.view(np.int64) & _EXPONENT).view(np.float64)


def _pieces(rest: Tensor, reach: Reach, bits: int) -> Iterator[Tensor]:
    """Yield tensors on grids, which add up to a finite one."""
    while True:
        yield (piece := _on_grid(rest.clone(), reach, bits)[0])
        if not array(rest.sub_(piece)).any():
            return


_ROWS_AND_COLUMNS = Reach([-1]), Reach([-2])


@rule("mm bmm")
def product(a: Tensor, b: Tensor) -> Tensor:
    function = torch.mm if a.ndim == 2 else torch.bmm
    if a.dtype != b.dtype or b.shape[-2:-1] != a.shape[-1:] or not (a.numel() and b.numel()):
        return function(a, b)  # which gives torch's own error, or zeros
    if b.shape[-1] == 1:  # a single result is often small by chance
        return total(a.double() * b.mT, -1, True).to(a.dtype)
    return Bilinear(function, _ROWS_AND_COLUMNS)(a, b)


@rule("mv")
def _mv(a: Tensor, b: Tensor) -> Tensor:
    return product(a, b[:, None]).squeeze(1)


@rule("dot vdot")
def _dot(a: Tensor, b: Tensor) -> Tensor:
    return _mv(a[None], b).squeeze(0)


def _with_bias(multiply: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def function(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
        result: Tensor = times(multiply(a, b), alpha)
        return result.add_(times(bias, beta)) if beta else result

    return function


rule("addmm baddbmm")(_with_bias(product))
rule("addmv")(_with_bias(_mv))
rule("addr")(_with_bias(lambda a, b: a[:, None] * b))


@rule("linalg_qr")
def _qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """For orthogonal initial weights. It is Gram-Schmidt in float64, and so R's diagonal is positive."""
    if mode != "reduced" or a.ndim != 2 or a.shape[0] < a.shape[1]:
        raise NoExactForm("any but the reduced form of one tall or square matrix")
    rows = a.t().double().clone(memory_format=torch.contiguous_format)
    for at, row in enumerate(rows):
        row.div_(sqrt(total(row * row)))
        rows[at + 1 :] -= total(rows[at + 1 :] * row, 1, True) * row
    q = rows.t().to(a.dtype)
    return q, product(q.t().float(), a.float()).triu_().to(a.dtype)
