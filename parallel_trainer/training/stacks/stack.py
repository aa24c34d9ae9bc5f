"""An epoch's steps for many folds at once. It leaves each fold's state as the loop would have left it."""

# MERGED-DOC """Neighbouring members that step alike are one wide model to the loop's own optimizer and average."""
# MERGED-DOC """Makes a stack of folds whose configs allow it, as far as their models turn out to be alike."""
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.objectives.terms import add_totals
from parallel_trainer.optim.average import Average
from parallel_trainer.optim.built_in import BuiltInMethod
from parallel_trainer.optim.method import LossAndGradient
from parallel_trainer.optim.optimizer import Optimizer
from parallel_trainer.optim.rules import SGD, Adam
from parallel_trainer.runtime.arrays import cuts
from parallel_trainer.support import private_api
from parallel_trainer.support.nested import leaves
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.loop.epochs import begin_epoch
from parallel_trainer.training.stacks.gradients import CannotStack, Chunk, Member, Node, Provider, RecordedProvider
from parallel_trainer.training.types.reduction import add_siblings

_BATCHES_AT_A_TIME = 64


class StepGroup:
    """`weights` and `gradients` are the members' rows of the stack's. Their own state changes only in `hand_back`."""

    def __init__(self, members: Sequence[Member], weights: Tensor, gradients: Tensor) -> None:
        self._members, leader = members, members[0]
        config, self._narrow = leader.fold.config, leader.state.flat_model.layout
        self._layout, self._gradient = self._narrow.repeated(len(members)), gradients.view(-1)
        factors = list(leader.state.optimizer.factors) * len(members)
        self._optimizer = Optimizer(config, None, factors, self._layout, weights.view(-1))
        self._average = Average(config, self._layout, weights.view(-1))
        self._method = _method_of(self._optimizer)
        wide = weights, *(vector.view_as(weights) for vector in self._method.vectors)
        self._held = [list(rows) for rows in zip(*wide, strict=True)]
        self._own = [[m.state.flat_model.weights, *_method_of(m.state.optimizer).vectors] for m in members]

    def take_over(self) -> None:
        state = self._members[0].state
        for held, own in zip(self._held, self._own, strict=True):
            private_api.foreach_copy(held, own)
        cohorts = _method_of(state.optimizer).cohorts
        self._method.cohorts = {self._layout.in_every_copy(mask): count for mask, count in cohorts.items()}
        self._average.take_over(state.average)

    def step(self, ahead: int, mask: int) -> None:
        """Take the step that is `ahead` steps past the members' own progress."""
        state = self._members[0].state
        gradient = LossAndGradient(0.0, self._gradient, self._layout.in_every_copy(mask))
        self._average.before_step()
        self._optimizer.step(gradient, state.rates(ahead), lambda: gradient)
        self._average.after_step(state.progress.epoch + 1, state.progress.batch + ahead)

    def hand_back(self, failed: Sequence[Member]) -> None:
        cohorts = {mask & self._narrow.everything: count for mask, count in self._method.cohorts.items()}
        for member, held, own in zip(self._members, self._held, self._own, strict=True):
            if member not in failed:
                private_api.foreach_copy(own, held)
                _method_of(member.state.optimizer).cohorts = cohorts
                member.state.average.take_over(self._average)


class Stack:
    """Its members must have one `stack_key`, and fit the provider. What it cannot compute is left to their loops."""

    def __init__(self, members: Sequence[Member], provider: Provider) -> None:
        self.members = list(members)
        self.refusal: str | None = None
        """Why members have left it."""
        self._provider, self._layout = provider, members[0].state.flat_model.layout
        self._shard_size = members[0].fold.config.train.shard_size or 0
        folds = {_data_key(member.fold): member.fold for member in members}  # trials share a fold's data
        each = [provider.tensors(fold, _preprocessed(fold)) for fold in folds.values()]
        first_rows = dict(zip(folds, itertools.accumulate((len(own[0]) for own in each), initial=0), strict=False))
        self._first_row = {member: first_rows[_data_key(member.fold)] for member in members}
        self._data = [torch.cat(pieces) for pieces in zip(*each, strict=True)]
        self._weights, self._gradients = (
            torch.zeros(len(members), self._layout.size, dtype=self._layout.dtype) for _ in "wg"
        )
        self._group = functools.lru_cache(4 * len(members))(self._new_group)
        self._gradient_views = functools.lru_cache(8)(self._views_of_gradients)

    def train_epoch(self, members: Sequence[Member], check: Callable[[], None], until_batch: int | None = None) -> None:
        """Take the steps left in the epoch of each of `members` that it has. `check` may raise between steps."""
        self.members = [
            m for m in members if m in self.members and not m.state.progress.is_trained(m.fold.config.train.epochs)
        ]
        for member in self.members:
            begin_epoch(member.fold, member.state)
        if changed := [member for member in self.members if not self._provider.still_fits(member)]:
            self._let_go(changed, "its attributes or variables change between epochs")
        shuffles: dict[Hashable, np.ndarray] = {}  # trials that share a seed share them
        orders = {}
        for m in self.members:
            key = m.fold.config.seed, m.fold.config.train.shuffle, m.fold.id, m.epochs_run
            if key not in shuffles:
                shuffles[key] = m.fold.batches.shuffled(m.epochs_run)
            orders[m] = shuffles[key] + self._first_row[m]
        waiting = self.members
        while waiting := [m for m in waiting if m in self.members and _next_batches(m, until_batch)[1] > 0]:
            size = _next_batches(waiting[0], until_batch)[0]
            alike = [member for member in waiting if _next_batches(member, until_batch)[0] == size]
            count = min(_BATCHES_AT_A_TIME, *(_next_batches(member, until_batch)[1] for member in alike))
            chunk = Chunk(alike, self._weights[: len(alike)], count, cuts(size, self._shard_size))
            try:
                failed = self._advance(chunk, [orders[member] for member in alike])
            except CannotStack as refusal:
                failed = alike
                if refusal.args:
                    self._let_go(self.members, str(refusal))
            waiting = [member for member in waiting if member not in failed]
            check()

    def _let_go(self, members: list[Member], reason: str) -> None:
        self.members, self.refusal = [member for member in self.members if member not in members], reason

    def _advance(self, chunk: Chunk, orders: list[np.ndarray]) -> list[Member]:
        """Take a chunk's steps. Returns the members whose loss was not finite, which are left as they were."""
        members, groups, first = chunk.members, [], 0
        for _, alike in itertools.groupby(members, step_key):
            groups.append(self._group(neighbours := tuple(alike), first))
            groups[-1].take_over()
            first += len(neighbours)
        leaf, statistics, totals = self._provider.leaves(chunk), _RunningStatistics(members), []
        for step, rows in enumerate(_rows(chunk, orders)):
            pieces = (rows[:, a:b] for a, b in itertools.pairwise(chunk.cuts))
            nodes = (leaf(step, shard, self._gathered(piece)) for shard, piece in enumerate(pieces))
            (batch,) = add_siblings(nodes, len(chunk.cuts) - 1, _add)
            if not step:
                self._provider.check(chunk, batch)
            self._take_mean(batch, len(members))
            for group in groups:
                group.step(step, batch.mask)
            members[0].state.flat_model.batch_norms.advance(batch.moments, statistics.of)
            totals.append(batch.totals)
        figures = np.empty((len(members), chunk.batches, len(totals[0]), 2))
        for step, terms in enumerate(totals):
            for term, pair in enumerate(terms.values()):
                figures[:, step, term, 0], figures[:, step, term, 1] = pair
        failed = [member for member, own in zip(members, figures, strict=True) if not np.isfinite(own).all()]
        for group in groups:
            group.hand_back(failed)
        statistics.hand_back(failed)
        for member, own in zip(members, figures, strict=True):
            if member not in failed:
                member.state.progress.lr = member.state.rates(chunk.batches - 1).lr
                for pairs in own.tolist():
                    member.state.progress.count_batch(dict(zip(totals[0], pairs, strict=True)))
        return failed

    def _gathered(self, rows: Tensor) -> list[Tensor]:
        flat = rows.reshape(-1)
        return [tensor.index_select(0, flat).unflatten(0, rows.shape) for tensor in self._data]

    def _take_mean(self, batch: Node, count: int) -> None:
        weight = batch.totals[batch.divisor][1]
        if isinstance(weight, np.ndarray) and (weight == weight[0]).all():
            weight = float(weight[0])
        for gradient, into in zip(batch.gradients, self._gradient_views(count, batch.mask), strict=True):
            own = weight if isinstance(weight, float) else into.new_tensor(weight).view(-1, *[1] * (into.ndim - 1))
            torch.div(gradient, own, out=into)

    def _new_group(self, members: tuple[Member, ...], first: int) -> StepGroup:
        rows = slice(first, first + len(members))
        return StepGroup(members, self._weights[rows], self._gradients[rows])

    def _views_of_gradients(self, count: int, mask: int) -> list[Tensor]:
        views = self._layout.views(self._gradients[:count])
        return [views[number] for number in self._layout.members(mask)]


class _RunningStatistics:
    """Copies of the members' BatchNorm buffers, with a row for each member."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._arrays: dict[tuple[nn.Module, str], np.ndarray] = {}

    def of(self, layer: nn.Module, attribute: str) -> np.ndarray:
        """`layer` is the first member's."""
        if (layer, attribute) not in self._arrays:
            self._arrays[layer, attribute] = np.stack(self._own(layer, attribute))
        return self._arrays[layer, attribute]

    def hand_back(self, failed: Sequence[Member]) -> None:
        for key, rows in self._arrays.items():
            for member, own, row in zip(self._members, self._own(*key), rows, strict=True):
                if member not in failed:
                    own[...] = row

    def _own(self, layer: nn.Module, attribute: str) -> list[np.ndarray]:
        models = [member.state.flat_model for member in self._members]
        number = models[0].batch_norms.layers.index(layer)
        return [model.buffers.published_array(model.batch_norms.layers[number], attribute) for model in models]


def _data_key(fold: Fold) -> Hashable:
    return id(fold.trial.source), fold.id


def _preprocessed(fold: Fold, count: int | None = None) -> tuple[object, object]:
    source = fold.trial.source
    rows = np.arange(count or source.description.rows)
    return source.assemble(source.fetch(rows, True, 0), fold.scalings, fold.trial.dtype)


def data_form(fold: Fold) -> Hashable:
    return tuple((path, tensor.shape, tensor.dtype) for path, tensor in leaves(_preprocessed(fold, 1)))


def _next_batches(member: Member, until_batch: int | None) -> tuple[int, int]:
    """Return the size of a member's next batch, and how many of that size follow in a row."""
    edges, progress = member.fold.batches.cuts, member.state.progress
    if progress.batch >= len(edges) - 1:
        return 0, 0
    size = edges[progress.batch + 1] - edges[progress.batch]
    count = len(edges) - 1 - progress.batch - (edges[-1] - edges[-2] != size)
    return size, count if until_batch is None else min(count, until_batch - progress.batch)


def _rows(chunk: Chunk, orders: list[np.ndarray]) -> Tensor:
    """Return the rows of the stack's data, as (batch, member, row)."""
    size, firsts = chunk.cuts[-1], (member.fold.batches.cuts[member.state.progress.batch] for member in chunk.members)
    own = [order[at : at + chunk.batches * size].reshape(-1, size) for order, at in zip(orders, firsts, strict=True)]
    return torch.from_numpy(np.stack(own, axis=1))


def _add(left: Node, right: Node) -> Node:
    if (left.mask, left.totals.keys()) != (right.mask, right.totals.keys()):
        raise CannotStack("shards of different sizes train different parameters")
    left.stop, left.gradients = right.stop, private_api.foreach_sum(left.gradients, right.gradients)
    add_totals(left.totals, right.totals)
    left.moments += right.moments
    return left


def step_key(member: Member) -> Hashable:
    """Return what members must share to be in one group."""
    progress, method = member.state.progress, _method_of(member.state.optimizer)
    # Only the fused kernels are known to round alike in their vector loop and their scalar one.
    if not isinstance(method.rule, SGD | Adam) or member.state.average.is_wanted:
        return member
    total = member.fold.batches_per_epoch if member.fold.config.schedule else None
    return (
        member.fold.trial.number,
        progress.epoch,
        progress.steps,
        progress.regime,
        tuple(method.cohorts.items()),
        total,
    )


def _method_of(optimizer: Optimizer) -> BuiltInMethod:
    assert isinstance(optimizer.method, BuiltInMethod)
    return optimizer.method


_MOST_WEIGHTS = 100_000  # past that, arithmetic outweighs dispatch, and a stack outgrows the cache


class StackBuilder:
    """Give it each member as soon as its model is built, and before the next one is. Raises `CannotStack`."""

    def __init__(self, first: Member) -> None:
        if len(first.state.flat_model.all_weights) > _MOST_WEIGHTS:
            raise CannotStack(f"it has more than {_MOST_WEIGHTS:,} weights")
        self.members = [first]
        self._form = data_form(first.fold)
        self._provider: Provider = RecordedProvider(first)

    def add(self, member: Member) -> bool:
        """Return False for one that differs from the first in more than its weights."""
        if fits := self._provider.fits(member) and data_form(member.fold) == self._form:
            self.members.append(member)
        return fits

    def build(self) -> Stack:
        if len(self.members) == 1:
            raise CannotStack("its folds differ in more than their weights")
        return Stack(self.members, self._provider)
