"""Matrix products that are exact, so that no kernel's order of additions can matter.

Each row of the left operand and each column of the right one is rounded onto a binary grid, 21 to 23 bits below its
largest element. All products and partial sums of a result then fit into float64, where the ordinary kernel is exact.

The grid costs about as much accuracy as float32's own additions would, unless large elements meet only small ones.
That shows as a row of results far below its operands' scale. Such a row is computed from as many pieces, each on a
finer grid, as it takes to lose nothing.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from parallel_trainer.exact.arithmetic import times
from parallel_trainer.exact.functions import sqrt
from parallel_trainer.exact.rules import NoExactForm, array, rule
from parallel_trainer.exact.sums import total

_PRECISIONS = {torch.float32: 24, torch.float64: 53}
_MOST_BITS = 23
_MOST_TERMS = 1024  # of a matrix product. More are taken in turns, since the grid would be coarser
_MOST_TERMS_IN_ONE_PIECE = 2**14
_LEAST_SHARE = 2.0**-6  # that a row's largest result must have, of its operands' scales times √terms
_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Bilinear:
    """A function each of whose results is a sum of at most `terms` products, of one element from each operand.

    `axes` are those of each operand along which one result's elements lie. `as_matrices` arranges the results, or
    the largest of them, and both operands' scales like a matrix product's: (…, rows, columns), (…, rows, 1), (…, 1, columns).
    """

    function: Callable[[Tensor, Tensor], Tensor]
    axes: tuple[Sequence[int], Sequence[int]]
    terms: int
    as_matrices: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]] = lambda *given: given

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        if a.dtype == torch.float64:
            return self._in_pieces(a, b)
        (left, left_scale), (right, right_scale) = map(_on_grid, (a, b), self.axes, self._bits)
        if self.terms > _MOST_TERMS_IN_ONE_PIECE:
            result = self._in_pieces(a, b, 2)
        else:
            result = self.function(left.double(), right.double()).float().add_(0.0)  # a kernel may give 0 or -0
        results, row_scales, column_scales = self.as_matrices(result, left_scale, right_scale)
        least = row_scales * (_LEAST_SHARE * math.sqrt(self.terms))
        is_kept = largest((results / column_scales.clamp_min(_TINY)).abs_(), [-1]) >= least
        if array(is_kept).all():
            return result
        return torch.where(
            is_kept.view(*is_kept.shape, *[1] * (result.ndim - is_kept.ndim)), result, self._in_pieces(a, b)
        )

    @property
    def _bits(self) -> tuple[int, int]:
        both = 53 - (self.terms - 1).bit_length()
        return min(_MOST_BITS, both - both // 2), min(_MOST_BITS, both // 2)

    def _in_pieces(self, a: Tensor, b: Tensor, most: int | None = None) -> Tensor:
        wide = a.double(), b.double()
        lefts, rights = (
            list(itertools.islice(_pieces(own.nan_to_num(0, 0, 0), axes, bits), most))
            for own, axes, bits in zip(wide, self.axes, self._bits, strict=True)
        )
        result = functools.reduce(Tensor.add_, itertools.starmap(self.function, itertools.product(lefts, rights)))
        if not all(array(own.isfinite()).all() for own in wide):  # which results are infinite or NaN has no order
            plain = self.function(*wide)
            result = torch.where(plain.isfinite(), result, plain)
        return result.to(a.dtype).add_(0.0)


def largest(sizes: Tensor, axes: Sequence[int]) -> Tensor:
    """The bits of magnitudes are in their order, with NaN last, and whole numbers are compared faster."""
    whole = sizes.view(torch.int32 if sizes.itemsize == 4 else torch.int64)
    return whole.amax(list(axes), True).view(sizes.dtype)


def _on_grid(x: Tensor, axes: Sequence[int], bits: int) -> tuple[Tensor, Tensor]:
    """Return `x` as whole multiples of a unit, none above 2**bits of them; and its largest magnitudes.

    Adding a larger number rounds off the low bits. The thousandth keeps what rounds up within the bound.
    """
    sizes = x.abs()
    scale = largest(sizes, axes)
    shift = scale * (2.0 ** (_PRECISIONS[x.dtype] - bits) * 1.001 + 1)
    return torch.add(x, shift, out=sizes).sub_(shift), scale


def _pieces(rest: Tensor, axes: Sequence[int], bits: int) -> Iterator[Tensor]:
    """Yield tensors on grids, which add up to a finite one."""
    while True:
        yield (piece := _on_grid(rest, axes, bits)[0])
        if not array((rest := rest - piece).abs() > 0).any():
            return


@rule("mm bmm")
def product(a: Tensor, b: Tensor) -> Tensor:
    terms, function = a.shape[-1], torch.mm if a.ndim == 2 else torch.bmm
    if a.dtype != b.dtype or b.shape[-2:-1] != (terms,) or not (a.numel() and b.numel()):
        return function(a, b)  # which gives torch's own error, or zeros
    if b.shape[-1] == 1:
        return total(a.double() * b.mT, -1, True).to(a.dtype)
    if terms > _MOST_TERMS:
        turns = map(product, a.split(_MOST_TERMS, -1), b.split(_MOST_TERMS, -2))
        return functools.reduce(Tensor.add_, map(Tensor.double, turns)).to(a.dtype)
    return Bilinear(function, ((-1,), (-2,)), terms)(a, b)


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
    return q, product(q.t(), a).triu_()
