"""The way to the gradient of a loss that sees the whole batch. Each shard is sent twice, so no engine knows of it.

coordinator: `batch_gradients`                    workers: `TwoPass`
asks for the outputs ───────────────────────────▶ forward pass of each shard
takes the loss, and its gradient by the outputs ◀──┘
sends each shard its rows of that gradient ─────▶ backward pass, after the same forward pass if its graph is gone
has the batch's gradient ◀──────────────────────── the tree, as for any loss

Keeping a graph between the passes saves time, and does not change the result.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.config.schema import Config
from parallel_trainer.objectives.terms import Term, Totals, add_totals, is_finite, totals_of
from parallel_trainer.support.seeds import Purpose
from parallel_trainer.support.transfers import synchronize, upload
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import loss_modules
from parallel_trainer.training.gradients.eager import Eager, Nodes
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.passes.forward import explaining_errors, score
from parallel_trainer.training.passes.pieces import Piece, is_by_row, joined, piece_of, put_together
from parallel_trainer.training.types.reduction import Gradient, GradientSum
from parallel_trainer.training.types.shards import Batch, Joined, Round, Shard, ShardExtras, Subset, diverged

Compute = Callable[[Round, Round], list[GradientSum]]
"""As `Engine.gradients`."""

_MOST_ROWS = 8192  # a matrix of all their pairs takes 256 MiB
_MOST_BYTES = 2**28  # of kept graphs, beside that of the shard that is being computed

_tickets = itertools.count()


def batch_gradients(
    fold: Fold, flat_model: FlatModel, compute: Compute, round_: Round, upcoming: Round
) -> list[GradientSum]:
    """Return each batch's sum, for a loss of either kind."""
    if not fold.config.joins_shards:
        return compute(round_, upcoming)
    ticket, second_pass, of_the_loss = next(_tickets), [], []
    sums = compute([[shard._replace(joined=Joined(ticket)) for shard in batch] for batch in round_], upcoming)
    for batch, found in zip(round_, sums, strict=True):
        pieces = [extra.unscored for extra in found.extras]
        found.totals, by_shard, own = _differentiated(fold, flat_model, batch, pieces)
        second_pass.append([s._replace(joined=Joined(ticket, g)) for s, g in zip(batch, by_shard, strict=True)])
        of_the_loss.append(own)
    for found, back, own in zip(sums, compute(second_pass, upcoming), of_the_loss, strict=True):
        vector, mask = back.gradients[()]
        for index, gradient in own.items():
            if mask >> index & 1:
                vector.views[index].add_(gradient)
            else:
                vector.views[index].copy_(gradient)
        found.gradients = {(): Gradient(vector, mask | sum(1 << index for index in own))}
    return sums


def most_rows(config: Config) -> int | None:
    assert config.loss is not None
    return config.loss.max_rows or (None if config.loss.name == "cox" else _MOST_ROWS)


def evaluation_totals(fold: Fold, flat_model: FlatModel, subset: int, rows: np.ndarray, pieces: list[Piece]) -> Totals:
    """Past `most_rows`, the rows are dealt into equal parts, so that data which is sorted by class stays mixed."""
    count, arrays, totals = math.ceil(len(rows) / (most_rows(fold.config) or len(rows))), joined(pieces), Totals()
    for first in range(count):
        part = [array[first::count] if array.shape[:1] == rows.shape else array for array in arrays]
        tensors = [upload(torch.tensor(array), flat_model.weights.device) for array in part]
        with torch.no_grad(), explaining_errors(f"the loss on {len(rows[first::count]):,} rows", fold.config):
            add_totals(totals, totals_of(_terms(fold, flat_model, subset, rows[first::count], pieces[0], tensors)))
    return totals


def _differentiated(
    fold: Fold, flat_model: FlatModel, batch: Batch, pieces: list[Piece]
) -> tuple[Totals, list[list[np.ndarray | None]], dict[int, Tensor]]:
    """Return the loss, each shard's share of its gradient, and the gradients of its own parameters."""
    whole = batch[0]._replace(rows=np.concatenate([shard.rows for shard in batch]))
    tensors = [upload(torch.tensor(array), flat_model.weights.device) for array in joined(pieces)]
    trained = [at for at in range(len(tensors)) if any(piece.trained[at] for piece in pieces)]
    inputs = [tensors[at].requires_grad_() for at in trained]
    own = _own_parameters(fold, flat_model)
    fold.seed(Purpose.WHOLE_BATCH, whole.epochs_run, whole.batch)
    with explaining_errors(whole, fold.config):
        copies = [tensor.clone() for tensor in tensors]  # which the loss may overwrite
        terms = _terms(fold, flat_model, Subset.TRAINING, whole.rows, pieces[0], copies)
        totals = totals_of(terms)
        if not is_finite(totals):
            raise diverged(whole)
        means = [term.total / totals[term.name][1] for term in terms if term.total.requires_grad and term.weight]
        found: Sequence[Tensor | None] = [None] * (len(inputs) + len(own))
        if means:
            found = torch.autograd.grad(
                functools.reduce(operator.add, means), [*inputs, *own.values()], allow_unused=True
            )
    by_shard: list[list[np.ndarray | None]] = [[None] * len(tensors) for _ in pieces]
    edges = np.cumsum([piece.rows for piece in pieces[:-1]], dtype=np.int64)
    for at, gradient in zip(trained, found, strict=False):
        if gradient is not None:
            array, is_cut = gradient.to_dense().cpu().numpy(), is_by_row([p.arrays[at] for p in pieces], pieces)
            for share, part in zip(by_shard, np.split(array, edges) if is_cut else [array], strict=False):
                share[at] = part.copy()
    of_own = zip(own, found[len(inputs) :], strict=True)
    return totals, by_shard, {index: gradient.to_dense() for index, gradient in of_own if gradient is not None}


def _terms(
    fold: Fold, flat_model: FlatModel, subset: int, rows: np.ndarray, first: Piece, tensors: list[Tensor]
) -> list[Term]:
    trial, (output, target) = fold.trial, put_together(first.form, iter(tensors))
    own = fold.row_weights(subset, rows)
    weights = None if own is None else upload(torch.tensor(own, dtype=trial.dtype), flat_model.weights.device)
    return score(trial, flat_model.module, output, target, len(rows), weights, subset)


def _own_parameters(fold: Fold, flat_model: FlatModel) -> dict[int, nn.Parameter]:
    """Return the loss's parameters that are being trained, by their number."""
    own = {parameter for module in loss_modules(fold.trial, flat_model.module) for parameter in module.parameters()}
    return {at: one for at, one in enumerate(flat_model.parameters) if one in own and one.requires_grad} if own else {}


class TwoPass:
    def __init__(self, eager: Eager) -> None:
        self._eager, self._passes = eager, eager.passes
        self._graphs = _KeptGraphs(eager.passes.flat_model.module)

    def sums(self, shards: Sequence[Shard]) -> Nodes:
        return self._eager.add_leaves(shards, self._leaf)

    def _leaf(self, shard: Shard) -> GradientSum:
        assert shard.joined is not None
        gradients = shard.joined.gradients
        return self._first_pass(shard) if gradients is None else self._second_pass(shard, gradients)

    def _first_pass(self, shard: Shard) -> GradientSum:
        """It builds a graph even if that cannot be kept, since having one may decide the kernels."""
        with self._graphs.first_pass(shard):
            (done,) = self._passes.forward(shard)
        captured = self._eager.results.capture(shard, [done])
        piece, tensors = piece_of(done.output, done.target, len(shard.rows))
        synchronize(self._passes.device)
        node = self._eager.results.read(captured)
        node.extras = [(node.extras or [ShardExtras({}, None)])[0]._replace(unscored=piece)]
        if not node.buffers:  # or the next shard would overwrite what the graph may hold
            self._graphs.keep(shard, tensors)
        return node

    def _second_pass(self, shard: Shard, gradients: Sequence[np.ndarray | None]) -> GradientSum:
        fold, tensors = self._passes.fold, self._graphs.take(shard)
        if tensors is None:
            (done,) = self._passes.forward(shard)
            tensors = piece_of(done.output, done.target, len(shard.rows))[1]
        else:
            self._passes.reset(shard)
        fold.seed(Purpose.BACKWARD, shard.epochs_run, shard.batch, shard.position)
        with explaining_errors(f"the backward pass of {shard}", fold.config):
            _pull_back(tensors, gradients)
        self._passes.flat_model.batch_norms.take_calls()
        return GradientSum.leaf(shard.position, {(): self._eager.take_gradient()})


class _KeptGraphs:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._ticket: int | None = None
        self._outputs: dict[tuple[int, int], list[Tensor]] = {}
        self._bytes_per_row: float | None = None

    @contextmanager
    def first_pass(self, shard: Shard) -> Iterator[None]:
        """Forget the graphs of earlier rounds. The first shard that passes tells the size of all."""
        assert shard.joined is not None
        if shard.joined.ticket != self._ticket:
            self._ticket, self._outputs = shard.joined.ticket, {}
        if self._bytes_per_row is not None:
            yield
            return
        weights, sizes = {parameter.data_ptr() for parameter in self._model.parameters()}, {}

        def count(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided and not tensor.is_nested and tensor.data_ptr() not in weights:
                sizes[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            yield
        self._bytes_per_row = sum(sizes.values()) / len(shard.rows)

    def keep(self, shard: Shard, outputs: list[Tensor]) -> None:
        """Keep a graph if there is room, or if it is the only one of its batch."""
        nbytes = (len(self._outputs) + 1) * len(shard.rows) * (self._bytes_per_row or 0)
        if nbytes <= _MOST_BYTES or (shard.shards_in_batch == 1 and not self._outputs):
            self._outputs[shard.batch, shard.position] = outputs

    def take(self, shard: Shard) -> list[Tensor] | None:
        assert shard.joined is not None
        return self._outputs.pop((shard.batch, shard.position), None) if shard.joined.ticket == self._ticket else None


def _pull_back(outputs: list[Tensor], gradients: Sequence[np.ndarray | None]) -> None:
    """The same as handing `backward` the gradients, which would import SymPy in every worker."""
    products = [
        (output * upload(torch.tensor(gradient, dtype=output.dtype), output.device)).sum()
        for output, gradient in zip(outputs, gradients, strict=True)
        if gradient is not None and output.requires_grad
    ]
    if products:
        functools.reduce(operator.add, products).backward()
