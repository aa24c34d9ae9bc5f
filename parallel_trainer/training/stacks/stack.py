"""An epoch's steps for many folds at once. It leaves each fold's state as the loop would have left it."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.data.batches import cuts
from parallel_trainer.optim.flat import FlatMethod
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.stacks.arithmetic import Arithmetic, is_written_out, summed
from parallel_trainer.training.stacks.dropout import Dropout, factors
from parallel_trainer.training.state import FoldState
from parallel_trainer.training.tree import add_siblings
from parallel_trainer.training.trial import Trial

_MOST_WEIGHTS = 100_000  # past that, arithmetic outweighs dispatch, and a stack outgrows the cache
_MOST_VALUES = 2**21  # of the data, which each member holds preprocessed
_BATCHES_AT_A_TIME = 64


def stack_key(trial: Trial) -> Hashable | None:
    """Return what trials must share to be stacked, or None for one that trains alone."""
    config, data, train, optimizer = trial.config, trial.source.description, trial.config.train, trial.config.optimizer
    if not is_written_out(trial) or optimizer.name not in ("sgd", "adam", "adamw") or trial.source.slow:
        return None
    per_step = (
        optimizer.constraint or optimizer.clip_norm or optimizer.first_averaged_epoch or train.ema or train.metrics
    )
    # After a warm start, the layers that it ignored have taken fewer steps than the others.
    by_layer = config.layers or optimizer.caffe_biases or (config.warm_start and config.warm_start.optimizer)
    if per_step or by_layer or trial.scheduler or config.is_endless or train.batches_per_round > 1:
        return None
    widths = [math.prod(data.input_shapes[0]), *np.ravel(config.model.args["hidden"]).tolist(), data.targets.outputs]
    if (
        sum(itertools.starmap(operator.mul, itertools.pairwise(widths))) > _MOST_WEIGHTS
        or data.rows * widths[0] > _MOST_VALUES
    ):
        return None
    rule = optimizer.model_dump(exclude={"lr", "weight_decay", "momentum", "momentum_growth"}), bool(optimizer.momentum)
    dropout = bool(config.model.args["dropout"] and config.model.dropout != 0)
    shape = widths, config.model.args["activation"], dropout, config.loss and config.loss.name
    return repr((shape, rule, train.batch_size, train.shard_size, train.precision))


@dataclass(eq=False)
class Member:
    """A fold that stands at the start of an epoch's rounds, or part of the way through them."""

    fold: Fold
    state: FoldState

    @property
    def method(self) -> FlatMethod:
        assert isinstance(self.state.optimizer.method, FlatMethod)
        return self.state.optimizer.method

    @property
    def epochs_run(self) -> int:
        return self.state.progress.epoch + 1 + self.state.progress.rejected_epochs

    @functools.cached_property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.fold.trial, self.state.network.model)

    @functools.cached_property
    def dropout(self) -> Dropout:
        return Dropout(self.fold, self.arithmetic)


@dataclass(slots=True)
class _Node:
    start: int
    stop: int
    gradients: list[Tensor]
    losses: Any


class Stack:
    """Its members must have one `stack_key`."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._arithmetic, self._layout = members[0].arithmetic, members[0].state.network.layout
        self._config = members[0].fold.config
        folds = {(id(m.fold.trial.source), m.fold.id): m.fold for m in members}  # trials share a fold's data
        pairs = [self._preprocessed(fold) for fold in folds.values()]
        first_rows = dict(zip(folds, itertools.accumulate((len(x) for x, _ in pairs), initial=0), strict=False))
        self._first_row = {m: first_rows[id(m.fold.trial.source), m.fold.id] for m in members}
        self._x, self._y = (torch.cat(side) for side in zip(*pairs, strict=True))
        self._memory = self._x.new_zeros(2 + len(members[0].method.vectors), len(members), self._layout.size)
        self._views = functools.cache(self._views_of)

    def train_epoch(self, members: Sequence[Member], check: Callable[[], None]) -> None:
        """Take the rest of each member's epoch, as far as its loss is finite. `check` may raise between steps."""
        # Rows are shuffled once for all trials that share a seed.
        shuffles: dict[Hashable, np.ndarray] = {}
        orders = {}
        for m in members:
            key = m.fold.config.seed, m.fold.config.train.shuffle, m.fold.id, m.epochs_run
            if key not in shuffles:
                shuffles[key] = m.fold.batches.shuffled(m.epochs_run)
            orders[m] = shuffles[key] + self._first_row[m]
        waiting = list(members)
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
        own = [vector for member in members for vector in (member.state.network.weights, *member.method.vectors)]
        held = [vector for at in range(len(members)) for vector in memory[1:, at]]
        torch._foreach_copy_(held, own)
        weight, limit = size * self._arithmetic.values_per_row, self._config.optimizer.clip_value
        runs, losses = _runs(members, memory), []
        for step, shards in enumerate(self._batches(members, orders, size, count)):
            (batch,) = add_siblings(self._nodes(parameters, shards), len(shards), _add)
            losses.append(batch.losses)
            for gradient, into in zip(batch.gradients, gradients, strict=True):
                torch.div(gradient, weight, out=into)
            if limit:
                memory[0].clamp_(-limit, limit)
            for leader, (gradient, weights, *state) in runs:
                rates = _rates(leader, step)
                leader.method.rule.step(
                    [weights], [gradient], [[s] for s in state], rates, leader.method.count + step + 1
                )
        by_member = np.stack(losses, axis=1) if len(shards) > 1 else summed(torch.stack(losses, dim=1))
        failed = [member for member, sums in zip(members, by_member, strict=True) if not np.isfinite(sums).all()]
        for at, member in enumerate(members):
            if member not in failed:
                vectors = slice(at * (len(memory) - 1), (at + 1) * (len(memory) - 1))
                torch._foreach_copy_(own[vectors], held[vectors])
                _record(member, by_member[at].tolist(), weight)
        return failed

    def _batches(
        self, members: list[Member], orders: list[np.ndarray], size: int, count: int
    ) -> Iterator[list[tuple[Tensor, Tensor, Tensor | None]]]:
        """Yield each batch's shards: inputs, targets and dropout's factors."""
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
                    None if kept is None else factors(kept[step, :, a:b], scales, self._x.dtype),
                )
                for piece, (a, b) in zip(pieces, edges, strict=True)
            ]

    def _nodes(self, parameters: list[Tensor], shards: list[tuple[Tensor, Tensor, Tensor | None]]) -> Iterator[_Node]:
        for place, shard in enumerate(shards):
            gradients, losses, _ = self._arithmetic.gradients(parameters, *shard)
            yield _Node(place, place + 1, gradients, summed(losses) if len(shards) > 1 else losses)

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
        return inputs.reshape(len(rows), -1), self._arithmetic.as_target(target)


def _next_batches(member: Member) -> tuple[int, int]:
    """Return the size of a member's next batch, and how many of that size follow in a row."""
    edges, batch = member.fold.batches.cuts, member.state.progress.batch
    size = edges[batch + 1] - edges[batch]
    return size, len(edges) - 1 - batch - (edges[-1] - edges[-2] != size)


def _runs(members: list[Member], memory: Tensor) -> list[tuple[Member, list[Tensor]]]:
    """Return the runs of neighbours that step alike, each as its first member and its spans of the memory."""

    def pace(member: Member) -> Hashable:
        progress, schedule = member.state.progress, member.fold.config.schedule
        total = member.fold.batches_per_epoch if schedule else None
        return member.fold.trial.number, progress.epoch, progress.steps, progress.regime, member.method.count, total

    runs, first = [], 0
    for _, group in itertools.groupby(members, pace):
        count = len(list(group))
        runs.append((members[first], [vectors[first : first + count].view(-1) for vectors in memory]))
        first += count
    return runs


def _rates(member: Member, ahead: int) -> Any:
    progress = member.state.progress
    return member.state.pace.rates(progress.steps + ahead, progress.epoch + 1, progress.regime)


def _add(left: _Node, right: _Node) -> _Node:
    torch._foreach_add_(left.gradients, right.gradients)
    return _Node(left.start, right.stop, left.gradients, left.losses + right.losses)


def _record(member: Member, sums: list[float], weight: int) -> None:
    progress = member.state.progress
    total, earlier = progress.totals.get("loss", (0.0, 0.0))
    progress.totals["loss"] = functools.reduce(operator.add, sums, total), earlier + weight * len(sums)
    progress.lr = _rates(member, len(sums) - 1).lr
    progress.steps, progress.batch = progress.steps + len(sums), progress.batch + len(sums)
    member.method.count += len(sums)
