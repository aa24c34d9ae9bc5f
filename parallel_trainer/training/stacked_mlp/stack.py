"""An epoch's steps for many folds at once. It leaves each fold's state as the loop would have left it."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer import private_api
from parallel_trainer.data.cuts import cuts
from parallel_trainer.optim.built_in import BuiltInMethod
from parallel_trainer.training.epochs import begin_epoch
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.reduction.tree import add_siblings
from parallel_trainer.training.stacked_mlp.dropout import Dropout, scaled_mask
from parallel_trainer.training.stacked_mlp.gradient import MlpGradient, summed
from parallel_trainer.training.state import FoldState

_BATCHES_AT_A_TIME = 64


@dataclass(eq=False)
class Member:
    """A fold in a stack."""

    fold: Fold
    state: FoldState

    @property
    def method(self) -> BuiltInMethod:
        assert isinstance(self.state.optimizer.method, BuiltInMethod)
        return self.state.optimizer.method

    @property
    def epochs_run(self) -> int:
        return self.state.progress.epoch + 1 + self.state.progress.rejected_epochs

    @functools.cached_property
    def mlp(self) -> MlpGradient:
        return MlpGradient(self.fold.trial, self.state.flat_model.module)

    @functools.cached_property
    def dropout(self) -> Dropout:
        return Dropout(self.fold, self.mlp)


@dataclass(slots=True)
class _Node:
    start: int
    stop: int
    gradients: list[Tensor]
    losses: Any


class Stack:
    """Its members must have one `stack_key`."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._mlp, self._layout = members[0].mlp, members[0].state.flat_model.layout
        self._config = members[0].fold.config
        folds = {(id(m.fold.trial.source), m.fold.id): m.fold for m in members}  # trials share a fold's data
        pairs = [self._preprocessed(fold) for fold in folds.values()]
        first_rows = dict(zip(folds, itertools.accumulate((len(x) for x, _ in pairs), initial=0), strict=False))
        self._first_row = {m: first_rows[id(m.fold.trial.source), m.fold.id] for m in members}
        self._x, self._y = (torch.cat(side) for side in zip(*pairs, strict=True))
        self._memory = self._x.new_zeros(2 + len(members[0].method.vectors), len(members), self._layout.size)
        self._views = functools.cache(self._views_of)

    def train_epoch(self, members: Sequence[Member], check: Callable[[], None]) -> None:
        """Take the steps left in each member's epoch, as far as its loss is finite. `check` may raise between steps."""
        members = [m for m in members if not m.state.progress.is_trained(m.fold.config.train.epochs)]
        for member in members:
            begin_epoch(member.fold, member.state)
        # Rows are shuffled once for all trials that share a seed.
        shuffles: dict[Hashable, np.ndarray] = {}
        orders = {}
        for m in members:
            key = m.fold.config.seed, m.fold.config.train.shuffle, m.fold.id, m.epochs_run
            if key not in shuffles:
                shuffles[key] = m.fold.batches.shuffled(m.epochs_run)
            orders[m] = shuffles[key] + self._first_row[m]
        waiting = [m for m in members if m.state.progress.batch < m.fold.batches_per_epoch]
        while waiting:
            size = _next_batches(waiting[0])[0]
            alike = [member for member in waiting if _next_batches(member)[0] == size]
            count = min(_BATCHES_AT_A_TIME, *(_next_batches(member)[1] for member in alike))
            failed = self._advance(alike, [orders[member] for member in alike], size, count)
            waiting = [m for m in waiting if m.state.progress.batch < m.fold.batches_per_epoch and m not in failed]
            check()

    def _advance(self, members: list[Member], orders: list[np.ndarray], size: int, count: int) -> list[Member]:
        """Take `count` batches of `size` rows. Returns the members that diverged, which are left as they were."""
        memory, parameters, gradients = self._views(len(members))
        own = [vector for member in members for vector in (member.state.flat_model.weights, *member.method.vectors)]
        held = [vector for at in range(len(members)) for vector in memory[1:, at]]
        private_api.foreach_copy(held, own)
        weight, limit = size * self._mlp.values_per_row, self._config.optimizer.clip_value
        groups, losses = _step_groups(members, memory), []
        for step, shards in enumerate(self._batches(members, orders, size, count)):
            (batch,) = add_siblings(self._nodes(parameters, shards), len(shards), _add)
            losses.append(batch.losses)
            for gradient, into in zip(batch.gradients, gradients, strict=True):
                torch.div(gradient, weight, out=into)
            if limit:
                memory[0].clamp_(-limit, limit)
            for leader, (gradient, weights, *state) in groups:
                rates = _rates(leader, step)
                leader.method.rule.step(
                    [weights], [gradient], [[s] for s in state], rates, leader.method.count + step + 1
                )
        by_member = np.stack(losses, axis=1) if len(shards) > 1 else summed(torch.stack(losses, dim=1))
        failed = [member for member, sums in zip(members, by_member, strict=True) if not np.isfinite(sums).all()]
        for at, member in enumerate(members):
            if member not in failed:
                vectors = slice(at * (len(memory) - 1), (at + 1) * (len(memory) - 1))
                private_api.foreach_copy(own[vectors], held[vectors])
                _record(member, by_member[at].tolist(), weight)
        return failed

    def _batches(
        self, members: list[Member], orders: list[np.ndarray], size: int, count: int
    ) -> Iterator[list[tuple[Tensor, Tensor, Tensor | None]]]:
        """Yield each batch's shards: inputs, targets and dropout's scaled mask."""
        firsts = [member.fold.batches.cuts[member.state.progress.batch] for member in members]
        rows = np.stack(
            [order[at : at + count * size].reshape(count, size) for order, at in zip(orders, firsts, strict=True)], 1
        )
        kept, scales = None, self._x.new_tensor([[[member.dropout.scale]] for member in members])
        if any(member.dropout.is_on for member in members):
            draws = (m.dropout.kept(m.epochs_run, at, count * size) for m, at in zip(members, firsts, strict=True))
            kept = np.stack([own.reshape(count, size, -1) for own in draws], axis=1)
        edges = list(itertools.pairwise(cuts(size, self._config.train.shard_size or size)))
        for step, batch in enumerate(torch.from_numpy(rows)):
            pieces = [batch] if len(edges) == 1 else [batch[:, a:b] for a, b in edges]
            yield [
                (
                    torch.embedding(self._x, piece),
                    torch.embedding(self._y, piece),
                    None if kept is None else scaled_mask(kept[step, :, a:b], scales, self._x.dtype),
                )
                for piece, (a, b) in zip(pieces, edges, strict=True)
            ]

    def _nodes(self, parameters: list[Tensor], shards: list[tuple[Tensor, Tensor, Tensor | None]]) -> Iterator[_Node]:
        for position, shard in enumerate(shards):
            gradients, losses, _ = self._mlp.gradients(parameters, *shard)
            yield _Node(position, position + 1, gradients, summed(losses) if len(shards) > 1 else losses)

    def _views_of(self, count: int) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Return the gradients, weights and optimizer state of `count` members; and views of the first two."""
        memory, size = self._memory[:, :count], self._layout.size

        def by_parameter(vectors: Tensor) -> list[Tensor]:
            first = map(torch.atleast_2d, self._layout.views(vectors[0]))
            return [view.as_strided((count, *view.shape), (size, view.shape[1], 1)) for view in first]

        return memory, by_parameter(memory[1]), by_parameter(memory[0])

    def _preprocessed(self, fold: Fold) -> tuple[Tensor, Tensor]:
        source = fold.trial.source
        rows = np.arange(source.description.rows)
        inputs, target = source.assemble(source.fetch(rows, True, 0), fold.scalings, fold.trial.dtype)
        return inputs.reshape(len(rows), -1), self._mlp.as_target(target)


def _next_batches(member: Member) -> tuple[int, int]:
    """Return the size of a member's next batch, and how many of that size follow in a row."""
    edges, batch = member.fold.batches.cuts, member.state.progress.batch
    size = edges[batch + 1] - edges[batch]
    return size, len(edges) - 1 - batch - (edges[-1] - edges[-2] != size)


def _step_groups(members: list[Member], memory: Tensor) -> list[tuple[Member, list[Tensor]]]:
    """Return the groups of neighbours that step alike, each as its first member and its spans of the memory."""

    def rate_schedule(member: Member) -> Hashable:
        progress, schedule = member.state.progress, member.fold.config.schedule
        total = member.fold.batches_per_epoch if schedule else None
        return member.fold.trial.number, progress.epoch, progress.steps, progress.regime, member.method.count, total

    groups, first = [], 0
    for _, group in itertools.groupby(members, rate_schedule):
        count = len(list(group))
        groups.append((members[first], [vectors[first : first + count].view(-1) for vectors in memory]))
        first += count
    return groups


def _rates(member: Member, ahead: int) -> Any:
    progress = member.state.progress
    return member.state.rate_schedule.rates(progress.steps + ahead, progress.epoch + 1, progress.regime)


def _add(left: _Node, right: _Node) -> _Node:
    private_api.foreach_add(left.gradients, right.gradients)
    return _Node(left.start, right.stop, left.gradients, left.losses + right.losses)


def _record(member: Member, sums: list[float], weight: int) -> None:
    progress = member.state.progress
    total, earlier = progress.totals.get("loss", (0.0, 0.0))
    progress.totals["loss"] = functools.reduce(operator.add, sums, total), earlier + weight * len(sums)
    progress.lr = _rates(member, len(sums) - 1).lr
    progress.steps, progress.batch = progress.steps + len(sums), progress.batch + len(sums)
    member.method.count += len(sums)
