"""Which folds can share a stack, and the steps that it takes for them. What it cannot compute is left to the loop."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.config.effects import settings_of
from parallel_trainer.objectives.terms import add_totals
from parallel_trainer.optim.built_in import RULES
from parallel_trainer.runtime.arrays import cuts
from parallel_trainer.support import private_api
from parallel_trainer.support.nested import leaves
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.loop.train import Member
from parallel_trainer.training.stacks.gradients import CannotStack, Chunk, Node, StackGradients
from parallel_trainer.training.stacks.groups import RunningStatistics, StepGroup, step_key
from parallel_trainer.training.types.reduction import add_siblings

_MOST_VALUES = 2**21  # of the data, which each member holds preprocessed
_MOST_WEIGHTS = 100_000  # past that, arithmetic outweighs dispatch, and a stack outgrows the cache
_BATCHES_AT_A_TIME = 64


def why_alone(trial: Trial) -> str | None:
    """Return what keeps a trial's folds out of stacks, as far as its config and data tell."""
    config, data = trial.config, trial.source.description
    for setting in settings_of(config):
        if setting.stack == "never":
            return f"{setting.key} is set"
    if config.joins_shards and config.train.shard_size != config.train.batch_size:
        return "the loss sees the joined shards of a batch"
    if config.optimizer.name not in RULES:
        return f"the optimizer is {config.optimizer.name}"
    if trial.scheduler:
        return "the schedule is a torch scheduler"
    if trial.source.slow or data.rows * sum(map(math.prod, data.input_shapes)) > _MOST_VALUES:
        return f"the inputs stay on disk, or have more than {_MOST_VALUES:,} values"
    return None


def stack_key(trial: Trial) -> str:
    """Return what trials must share to be stacked."""
    data = trial.source.description
    shared = [(setting.key, setting.value) for setting in settings_of(trial.config) if setting.stack == "same"]
    return repr((shared, data.input_shapes, data.targets.outputs, data.weights is None))


class StackBuilder:
    """Give it each member as soon as its model is built, and before the next one is. Raises `CannotStack`."""

    def __init__(self) -> None:
        self._members: list[Member] = []
        self._gradients: StackGradients | None = None

    def add(self, member: Member) -> bool:
        """Return False for one that differs from the first in more than its weights."""
        if self._gradients is None:
            if len(member.state.flat_model.all_weights) > _MOST_WEIGHTS:
                raise CannotStack(f"it has more than {_MOST_WEIGHTS:,} weights")
            self._gradients, self._form = StackGradients(member), _data_form(member.fold)
        elif not self._gradients.fits(member) or _data_form(member.fold) != self._form:
            return False
        self._members.append(member)
        return True

    def build(self, on_leaving: Callable[[str], None]) -> "Stack | None":
        """`on_leaving` is told why members leave the stack later."""
        if len(self._members) == 1:
            raise CannotStack("its folds differ in more than their weights")
        return Stack(self._members, self._gradients, on_leaving) if self._gradients else None


class Stack:
    def __init__(self, members: Sequence[Member], gradients: StackGradients, on_leaving: Callable[[str], None]) -> None:
        self._members, self._source, self._on_leaving = set(members), gradients, on_leaving
        self._layout = members[0].state.flat_model.layout
        self._shard_size = members[0].fold.config.train.shard_size or 0
        folds = {_data_key(member.fold): member.fold for member in members}  # trials share a fold's data
        each = [gradients.tensors(fold, _preprocessed(fold)) for fold in folds.values()]
        first_rows = dict(zip(folds, itertools.accumulate((len(own[0]) for own in each), initial=0), strict=False))
        self._first_row = {member: first_rows[_data_key(member.fold)] for member in members}
        self._data = [torch.cat(pieces) for pieces in zip(*each, strict=True)]
        self._weights = torch.zeros(len(members), self._layout.size, dtype=self._layout.dtype)
        self._gradients = torch.zeros_like(self._weights)
        self._group = functools.lru_cache(4 * len(members))(self._new_group)
        self._gradient_views = functools.lru_cache(8)(self._views_of_gradients)

    def take_steps(self, members: Sequence[Member]) -> Iterator[tuple[list[Member], int]]:
        waiting = [member for member in members if member in self._members and member.is_active]
        if changed := [member for member in waiting if not self._source.still_fits(member)]:
            self._let_go(changed, "its attributes or variables change between epochs")
        orders = self._orders(waiting)
        while waiting := [member for member in waiting if member in self._members and _next_batches(member)[1] > 0]:
            size = _next_batches(waiting[0])[0]
            alike = [member for member in waiting if _next_batches(member)[0] == size]
            count = min(_BATCHES_AT_A_TIME, *(_next_batches(member)[1] for member in alike))
            chunk = Chunk(alike, self._weights[: len(alike)], count, cuts(size, self._shard_size))
            try:
                failed = self._advance(chunk, [orders[member] for member in alike])
            except CannotStack as refusal:
                failed = alike
                if refusal.args:
                    self._let_go(list(self._members), str(refusal))
            waiting = [member for member in waiting if member not in failed]
            yield [member for member in alike if member not in failed], count

    def _let_go(self, members: list[Member], reason: str) -> None:
        self._members.difference_update(members)
        self._on_leaving(reason)

    def _orders(self, members: list[Member]) -> dict[Member, np.ndarray]:
        """Return each member's rows of the stack's data, in this epoch's order."""
        shuffles: dict[Hashable, np.ndarray] = {}  # trials that share a seed share them
        orders = {}
        for member in members:
            fold = member.fold
            key = fold.config.seed, fold.config.train.shuffle, fold.id, member.epochs_run
            if key not in shuffles:
                shuffles[key] = fold.batches.shuffled(member.epochs_run)
            orders[member] = shuffles[key] + self._first_row[member]
        return orders

    def _advance(self, chunk: Chunk, orders: list[np.ndarray]) -> list[Member]:
        """Take a chunk's steps. Returns the members whose loss was not finite, which are left as they were."""
        members, groups, first = chunk.members, [], 0
        for _, alike in itertools.groupby(members, step_key):
            neighbours = tuple(alike)
            groups.append(self._group(neighbours, first))
            groups[-1].take_over()
            first += len(neighbours)
        leaves_of, statistics, totals = self._source.leaves(chunk), RunningStatistics(members), []

        for step, rows in enumerate(_rows(chunk, orders)):
            nodes = leaves_of(step, (self._gathered(rows[:, a:b]) for a, b in itertools.pairwise(chunk.cuts)))
            (batch,) = add_siblings(nodes, len(chunk.cuts) - 1, _add)
            if not step:
                self._source.check(chunk, batch)
            self._take_mean(batch, len(members))
            for group in groups:
                group.take_batch(batch.mask)
            members[0].state.flat_model.batch_norms.advance(batch.moments, statistics.of)
            totals.append(batch.totals)

        losses = np.empty((len(members), chunk.batches, len(totals[0]), 2))
        for step, terms in enumerate(totals):
            for term, pair in enumerate(terms.values()):
                losses[:, step, term, 0], losses[:, step, term, 1] = pair
        failed = [member for member, own in zip(members, losses, strict=True) if not np.isfinite(own).all()]
        for group in groups:
            group.hand_back(failed)
        statistics.hand_back(failed)
        for member, own in zip(members, losses, strict=True):
            if member not in failed:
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


def _data_key(fold: Fold) -> Hashable:
    return id(fold.trial.source), fold.id


def _preprocessed(fold: Fold, count: int | None = None) -> tuple[Any, Any]:
    source = fold.trial.source
    rows = np.arange(count or source.description.rows)
    return source.assemble(source.fetch(rows, True, 0), fold.scalings, fold.trial.dtype)


def _data_form(fold: Fold) -> Hashable:
    return tuple((path, tensor.shape, tensor.dtype) for path, tensor in leaves(_preprocessed(fold, 1)))


def _next_batches(member: Member) -> tuple[int, int]:
    """Return the size of a member's next batch, and how many of that size it may take in a row."""
    edges, batch = member.fold.batches.cuts, member.state.progress.batch
    if batch >= len(edges) - 1:
        return 0, 0
    size = edges[batch + 1] - edges[batch]
    count = len(edges) - 1 - batch - (edges[-1] - edges[-2] != size)
    return size, int(min(count, member.steps_allowed))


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
