"""A loss that is called on the joined outputs of a batch's shards, or in evaluation on those of all the rows."""

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.config.schema import Config
from parallel_trainer.objectives.terms import Term, Totals, add_totals, is_finite, totals_of
from parallel_trainer.support.seeds import Purpose
from parallel_trainer.support.transfers import upload
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.passes.forward import Pass, explaining_errors, score
from parallel_trainer.training.passes.pieces import Form, Piece, is_by_row, joined, put_together, taken_apart
from parallel_trainer.training.types.exchange import Answer, Exchange, Request
from parallel_trainer.training.types.reduction import Gradient, GradientSum, TermGroup
from parallel_trainer.training.types.shards import Shard, Subset, diverged
from parallel_trainer.training.types.spool import Spool, release

_MOST_ROWS = 8192  # a matrix of all their pairs takes 256 MiB


def shard_objective(done: Pass, rows: int, exchange: Exchange) -> dict[TermGroup, Tensor]:
    """A shard's side: hand in the outputs, and return a sum whose gradient is the shard's share of the loss's.

    That is the same as handing `backward` the outputs' gradients, which would import SymPy in every worker.
    """
    form, tensors = taken_apart(done.output, done.target)
    own = rows, form, [tensor.requires_grad for tensor in tensors]
    gradients = exchange(Request("loss", None, own, [tensor.detach() for tensor in tensors]))
    products = [
        (tensor * gradient).sum()
        for tensor, gradient in zip(tensors, gradients, strict=True)
        if gradient is not None and tensor.requires_grad
    ]
    # Without any, the shard still needs a vector, for the gradients of the loss's own parameters.
    return {(): functools.reduce(operator.add, products) if products else torch.zeros((), requires_grad=True)}


class BatchLoss(NamedTuple):
    totals: Totals
    answers: list[Answer]  # each shard's share of the gradient by the outputs
    gradients: dict[int, Tensor]  # of the parameters that the loss uses itself, by their number

    def added_to(self, found: GradientSum) -> GradientSum:
        found.totals = self.totals
        if self.gradients:
            vector, mask = found.gradients[()]
            for index, gradient in self.gradients.items():
                if mask >> index & 1:
                    vector.views[index].add_(gradient)
                else:
                    vector.views[index].copy_(gradient)
            found.gradients = {(): Gradient(vector, mask | sum(1 << index for index in self.gradients))}
        return found


def batch_loss(fold: Fold, flat_model: FlatModel, batch: Shard, requests: Sequence[Request]) -> BatchLoss:
    """`batch` has the rows of all shards. Raises `CannotJoin`."""
    pieces = [Piece(request.own[0], request.own[1], request.values) for request in requests]
    tensors = _on_device(joined(pieces), flat_model)
    trained = [at for at in range(len(tensors)) if any(request.own[2][at] for request in requests)]
    inputs = [tensors[at].requires_grad_() for at in trained]
    own = {at: parameter for at, parameter in enumerate(flat_model.parameters) if parameter.requires_grad}
    fold.seed(Purpose.WHOLE_BATCH, batch.epochs_run, batch.batch)
    with explaining_errors(batch, fold.config):
        copies = [tensor.clone() for tensor in tensors]  # which the loss may overwrite
        terms = _terms(fold, flat_model, Subset.TRAINING, batch.rows, pieces[0].form, copies)
        totals = totals_of(terms)
        if not is_finite(totals):
            raise diverged(batch)
        means = [term.total / totals[term.name][1] for term in terms if term.total.requires_grad and term.weight]
        found: Sequence[Tensor | None] = [None] * (len(inputs) + len(own))
        if means:
            found = torch.autograd.grad(
                functools.reduce(operator.add, means), [*inputs, *own.values()], allow_unused=True
            )
    answers: list[Answer] = [[None] * len(tensors) for _ in pieces]
    edges = np.cumsum([piece.rows for piece in pieces[:-1]], dtype=np.int64)
    for at, gradient in zip(trained, found, strict=False):
        if gradient is not None:
            array = gradient.to_dense().cpu().numpy()
            is_cut = is_by_row([piece.arrays[at] for piece in pieces], pieces)
            parts = np.split(array, edges) if is_cut else [array, *[np.zeros_like(array)] * len(edges)]
            for answer, part in zip(answers, parts, strict=True):
                answer[at] = part.copy()
    of_own = zip(own, found[len(inputs) :], strict=True)
    return BatchLoss(totals, answers, {index: one.to_dense() for index, one in of_own if one is not None})


def most_rows(config: Config) -> int | None:
    assert config.loss is not None
    return config.loss.max_rows or (None if config.loss.name == "cox" else _MOST_ROWS)


class HeldOutLoss:
    """Joins the pieces of an evaluation. Those that differ in their shapes, as padding makes them, are scored apart."""

    def __init__(self, fold: Fold, flat_model: FlatModel, subset: int) -> None:
        self._fold, self._flat_model, self._subset = fold, flat_model, subset
        self._groups: dict[Hashable, _Group] = {}

    def add(self, rows: np.ndarray, piece: Piece) -> None:
        by_row = {at: array for at, array in enumerate(piece.arrays) if is_by_row([array], [piece])}
        others = [None if at in by_row else array for at, array in enumerate(piece.arrays)]
        shapes = [array.shape[1:] for array in by_row.values()]
        key = repr((piece.form, shapes)), *(None if one is None else (one.shape, one.tobytes()) for one in others)
        if key not in self._groups:
            self._groups[key] = _Group(piece.form, others, Spool(self._fold.scratch))
        self._groups[key].spool.add({"rows": rows, **by_row})

    def totals(self) -> Totals:
        """Past `most_rows`, the rows are dealt into equal parts, so that data which is sorted by class stays mixed."""
        fold, totals = self._fold, Totals()
        for form, others, spool in self._groups.values():
            by_row = spool.joined()
            count = math.ceil(len(by_row["rows"]) / (most_rows(fold.config) or len(by_row["rows"])))
            for first in range(count):
                rows = by_row["rows"][first::count]
                arrays = [by_row[at][first::count] if one is None else one for at, one in enumerate(others)]
                with torch.no_grad(), explaining_errors(f"the loss on {len(rows):,} rows", fold.config):
                    tensors = _on_device(arrays, self._flat_model)
                    add_totals(totals, totals_of(_terms(fold, self._flat_model, self._subset, rows, form, tensors)))
                for array in by_row.values():
                    release(array)
        return totals


class _Group(NamedTuple):
    form: Form
    others: list[Any]  # the arrays that are not by row, which its pieces have in common; None for the rest
    spool: Spool


def _on_device(arrays: Sequence[np.ndarray], flat_model: FlatModel) -> list[Tensor]:
    return [upload(torch.tensor(array), flat_model.weights.device) for array in arrays]


def _terms(
    fold: Fold, flat_model: FlatModel, subset: int, rows: np.ndarray, form: Form, tensors: list[Tensor]
) -> list[Term]:
    trial, (output, target) = fold.trial, put_together(form, iter(tensors))
    own = fold.row_weights(subset, rows)
    weights = None if own is None else upload(torch.tensor(own, dtype=trial.dtype), flat_model.weights.device)
    return score(trial, flat_model.module, output, target, len(rows), weights, subset)
