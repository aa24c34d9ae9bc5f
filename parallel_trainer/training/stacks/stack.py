"""Which folds can share a stack, and the steps that it takes for them. What it cannot compute is left to the loop."""

import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.config.effects import settings_of
from parallel_trainer.objectives.terms import add_totals
from parallel_trainer.optim.built_in import RULES
from parallel_trainer.optim.optimizer import drop_rounding
from parallel_trainer.runtime.arrays import cuts
from parallel_trainer.support import private_api
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.gradients.trace.threads import call_on
from parallel_trainer.training.loop.train import Member
from parallel_trainer.training.stacks.feed import Feed, data_form, may_read_model
from parallel_trainer.training.stacks.gradients import CannotStack, Chunk, Node, StackGradients, refusing
from parallel_trainer.training.stacks.groups import RunningStatistics, StepGroup, step_key
from parallel_trainer.training.stacks.variants import KeptTraces, Variants
from parallel_trainer.training.types.reduction import add_siblings

_MOST_MEMBERS = 32
_MOST_WEIGHTS = 2**20  # of a member, since the stack holds a copy of its state
# Of all members: their weights, and what a shard makes. Past these, the cache costs more than the batching saves.
_STACK_WEIGHTS, _STACK_BYTES = 2**21, 2**25
_CHUNK_BATCHES, _CHUNK_BYTES = 64, 2**29  # that its shards make, so that a stop does not wait long
_ARGUMENTS = re.compile(r"(model|loss)\.args\.|model\.dropout")


def why_alone(trial: Trial) -> str | None:
    """Return what keeps a trial's folds out of stacks, as far as its config and data tell."""
    config = trial.config
    for setting in settings_of(config):
        if setting.stack == "never":
            return f"{setting.key} is set"
    if config.joins_shards and config.train.shard_size != config.train.batch_size:
        return "the loss sees the joined shards of a batch"
    if config.optimizer.name not in RULES:
        return f"the optimizer is {config.optimizer.name}"
    if trial.scheduler:
        return "the schedule is a torch scheduler"
    return "the inputs stay on disk" if trial.source.slow else None


def stack_key(trial: Trial) -> str:
    """Return what trials must share to be stacked. Whether a fraction matters is seen in the traces."""
    data = trial.source.description
    shared = [
        (key, value != 0 if type(value) is float and _ARGUMENTS.match(key) else value)
        for key, value, _, stack in settings_of(trial.config)
        if stack == "same"
    ]
    return repr((shared, data.input_shapes, data.targets.outputs, data.weights is None))


class StackBuilder:
    """Give it each member as soon as its model is built, and before the next one is. Raises `CannotStack`."""

    def __init__(self, kept: KeptTraces) -> None:
        self._kept = kept
        self._members: list[Member] = []
        self._has_misfits = False

    def add(self, member: Member) -> bool:
        """Return False for one that differs from the first in more than its weights and its plain numbers."""
        with refusing():
            if not self._members:
                if len(member.state.flat_model.all_weights) > _MOST_WEIGHTS:
                    raise CannotStack(f"it has more than {_MOST_WEIGHTS:,} weights")
                if may_read_model(member.fold):
                    raise CannotStack("it is kept in a variable, where a transform can read it")
                self._form = _form(member)
                self._variants = Variants(member, (stack_key(member.fold.trial), self._form), self._kept)
            elif _form(member) != self._form or not self._variants.add(member):
                self._has_misfits = True
                return False
        self._members.append(member)
        return True

    @property
    def most_members(self) -> int:
        """How many like the first a stack gains from."""
        weights, nbytes = len(self._members[0].state.flat_model.all_weights), self._variants.first_shape.nbytes
        return max(1, min(_MOST_MEMBERS, _STACK_WEIGHTS // weights, _STACK_BYTES // nbytes))

    @property
    def is_full(self) -> bool:
        return bool(self._members) and len(self._members) >= self.most_members

    def build(self, cores: Callable[[], int], on_leaving: Callable[[str], None]) -> "Stack | None":
        """`cores` says how many it may use now. `on_leaving` is told why members leave the stack later."""
        if len(self._members) == 1 and self._has_misfits:
            raise CannotStack("its folds differ in more than their weights")
        return Stack(self._members, self._variants, cores, on_leaving) if self._members else None


def _form(member: Member) -> Hashable:
    """Return what members must share that is in no trace."""
    flat_model = member.state.flat_model
    parameters = tuple((one.shape, one.stride()) for one in flat_model.parameters)
    return parameters, tuple(layer.momentum for layer in flat_model.batch_norms.layers), data_form(member.fold)


class Stack:
    def __init__(
        self, members: Sequence[Member], variants: Variants, cores: Callable[[], int], on_leaving: Callable[[str], None]
    ) -> None:
        self._members, self._variants, self._on_leaving = set(members), variants, on_leaving
        self._cores = cores
        self._source = StackGradients(variants, Feed(members, variants))
        self._layout = members[0].state.flat_model.layout
        self._normed_biases = members[0].state.optimizer.normed_biases
        self._shard_size = members[0].fold.config.train.shard_size or 0
        self._weights = torch.zeros(len(members), self._layout.size, dtype=self._layout.dtype)
        self._gradients, self._number = torch.zeros_like(self._weights), self._weights.numpy().dtype
        self._group = functools.lru_cache(4 * len(members))(self._new_group)
        self._gradient_views = functools.lru_cache(8)(self._views_of_gradients)

    def take_steps(self, members: Sequence[Member]) -> Iterator[tuple[list[Member], int]]:
        waiting = [member for member in members if member in self._members and member.is_active]
        if changed := [member for member in waiting if not self._variants.is_unchanged(member)]:
            self._let_go(changed, "its attributes or variables change between epochs")
        while waiting := [member for member in waiting if member in self._members and _next_batches(member)[1] > 0]:
            size = _next_batches(waiting[0])[0]
            alike = [member for member in waiting if _next_batches(member)[0] == size]
            edges = cuts(size, self._shard_size)
            most = _CHUNK_BYTES // (self._variants.first_shape.nbytes * len(alike) * (len(edges) - 1))
            count = min(_CHUNK_BATCHES, max(1, most), *(_next_batches(member)[1] for member in alike))
            try:
                failed = self._advance(Chunk(alike, self._weights[: len(alike)], count, edges, self._cores()))
            except CannotStack as refusal:
                failed = alike
                if refusal.args:
                    self._let_go(list(self._members), str(refusal))
            waiting = [member for member in waiting if member not in failed]
            yield [member for member in alike if member not in failed], count

    def _let_go(self, members: list[Member], reason: str) -> None:
        self._members.difference_update(members)
        self._on_leaving(reason)

    def _advance(self, chunk: Chunk) -> list[Member]:
        """Take a chunk's steps. Returns the members whose loss was not finite, which are left as they were."""
        members, groups, first = chunk.members, [], 0
        for _, alike in itertools.groupby(members, step_key):
            neighbours = tuple(alike)
            groups.append(self._group(neighbours, first))
            groups[-1].take_over()
            first += len(neighbours)
        leaves_of, statistics, totals = self._source.leaves(chunk), RunningStatistics(members), []
        may_share = all(group.may_use_threads for group in groups)

        for step in range(chunk.batches):
            (batch,) = add_siblings(leaves_of(step), len(chunk.cuts) - 1, _add)
            if not step:
                self._source.check(chunk, batch)
            call_on(min(chunk.cores, self._source.threads) if may_share else 1, self._step, batch, groups, len(members))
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
                member.state.progress.count_batches(dict(zip(totals[0], own.swapaxes(0, 1), strict=True)))
        return failed

    def _step(self, batch: Node, groups: list[StepGroup], count: int) -> None:
        self._take_mean(batch, count)
        drop_rounding(self._gradients[:count], batch.mask, self._layout, self._normed_biases)
        for group in groups:
            group.take_batch(batch.mask)

    def _take_mean(self, batch: Node, count: int) -> None:
        weight = torch.from_numpy(np.array(batch.totals[batch.divisor][1], self._number))
        for gradient, into in zip(batch.gradients, self._gradient_views(count, batch.mask), strict=True):
            torch.div(gradient, weight.view(-1, *[1] * (into.ndim - 1)) if weight.ndim else weight, out=into)

    def _new_group(self, members: tuple[Member, ...], first: int) -> StepGroup:
        rows = slice(first, first + len(members))
        return StepGroup(members, self._weights[rows], self._gradients[rows])

    def _views_of_gradients(self, count: int, mask: int) -> list[Tensor]:
        views = self._layout.views(self._gradients[:count])
        return [views[number] for number in self._layout.members(mask)]


def _next_batches(member: Member) -> tuple[int, int]:
    """Return the size of a member's next batch, and how many of that size it may take in a row."""
    edges, batch = member.fold.batches.cuts, member.state.progress.batch
    if batch >= len(edges) - 1:
        return 0, 0
    size = edges[batch + 1] - edges[batch]
    count = len(edges) - 1 - batch - (edges[-1] - edges[-2] != size)
    return size, int(min(count, member.steps_allowed))


def _add(left: Node, right: Node) -> Node:
    if (left.mask, left.totals.keys()) != (right.mask, right.totals.keys()):
        raise CannotStack("shards of different sizes train different parameters")
    left.stop, left.gradients = right.stop, private_api.foreach_sum(left.gradients, right.gradients)
    add_totals(left.totals, right.totals)
    left.moments += right.moments
    return left
