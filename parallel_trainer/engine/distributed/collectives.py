"""How flat vectors cross between ranks: in slices, so that no link carries much more than an all-reduce's load.

An all-reduce adds in an order that depends on the number of ranks. Here each rank receives one slice of every
node of the tree, and adds those slices in the tree. An element's additions are thus the same as on one machine.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from parallel_trainer.engine.distributed.transport import Ranks, Transfers
from parallel_trainer.training.types.reduction import add_siblings

_ALIGNMENT = 64  # elements


class Sum(NamedTuple):
    """One gradient to be added: that of one group of loss terms in a batch."""

    leaves: int
    first: int
    last: int  # elements outside first:last have no gradient in any node
    nodes: list[tuple[int, int, int, int | None]]  # in order: start, stop, rank, and that rank's vector, if any


@dataclass(slots=True)
class _Piece:
    start: int
    stop: int
    values: Tensor | None


def scattered(ranks: Ranks, vectors: Sequence[Tensor]) -> Transfers:
    """Return what rank 0 sends so that all get its values: a slice of each vector for each other rank."""
    return [pair for vector in vectors for pair in enumerate(_cut(vector, 0, len(vector), ranks.count - 1), 1)]


def gather(ranks: Ranks, vectors: Sequence[Tensor]) -> None:
    """On every other rank: receive that slice, pass it on, and receive the rest."""
    slices = list(scattered(ranks, vectors))
    own = [values for rank, values in slices if rank == ranks.rank]
    ranks.batch_p2p((), [(0, values) for values in own])
    if peers := ranks.others[1:]:
        ranks.batch_p2p(
            [(rank, values) for values in own for rank in peers], [pair for pair in slices if pair[0] in peers]
        )


def add_up(ranks: Ranks, sums: Sequence[Sum], own: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Leave each sum in its vector of `results`, which rank 0 alone gives. The `own` vectors are overwritten."""
    me, owners = ranks.rank, ranks.count
    sends, receipts, trees = [], [], []
    for total in sums:
        pieces = []
        for start, stop, rank, number in total.nodes:
            values = None
            if number is not None and rank == me:
                slices = _cut(own[number], total.first, total.last, owners)
                sends += [(owner, part) for owner, part in enumerate(slices) if owner != me]
                values = slices[me]
            elif number is not None:
                values = torch.empty_like(_cut(own[0], total.first, total.last, owners)[me])
                receipts.append((rank, values))
            pieces.append(_Piece(start, stop, values))
        trees.append(pieces)
    ranks.batch_p2p(sends, receipts)
    added = [add_siblings(pieces, total.leaves, _add)[0].values for total, pieces in zip(sums, trees, strict=True)]
    mine = [values for values in added if values is not None]
    if me:
        ranks.batch_p2p([(0, values) for values in mine], ())
        return
    targets = [_cut(result, total.first, total.last, owners) for total, result in zip(sums, results, strict=True)]
    for slices, values in zip(targets, mine, strict=True):
        if slices[0].data_ptr() != values.data_ptr():
            slices[0].copy_(values)
    ranks.batch_p2p((), [(owner, slices[owner]) for slices in targets for owner in range(1, owners)])


def _cut(vector: Tensor, first: int, last: int, count: int) -> list[Tensor]:
    if count == 1:
        return [vector[first:last]]
    blocks = -(-(last - first) // _ALIGNMENT)
    bounds = [min(first + blocks * index // count * _ALIGNMENT, last) for index in range(count + 1)]
    return [vector[start:stop] for start, stop in itertools.pairwise(bounds)]


def _add(left: _Piece, right: _Piece) -> _Piece:
    if left.values is not None and right.values is not None:
        left.values.add_(right.values)
    return _Piece(left.start, right.stop, right.values if left.values is None else left.values)
