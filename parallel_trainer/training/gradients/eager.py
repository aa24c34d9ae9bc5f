"""The reference way to a shard's gradient: the user's own code, and autograd. Every other way builds on it."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from parallel_trainer.objectives.terms import Term
from parallel_trainer.support import private_api
from parallel_trainer.support.transfers import synchronize
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.gradients.suspending import Suspender
from parallel_trainer.training.gradients.whole_batch_loss import shard_objective
from parallel_trainer.training.model.batch_norm import ShardNorms
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.model.layer_rules import phase_parameters
from parallel_trainer.training.passes.forward import Given, Pass, add_hints, term_groups
from parallel_trainer.training.passes.results import Captured, ShardResults
from parallel_trainer.training.passes.shard import ShardPasses, joins_batch_norm
from parallel_trainer.training.types.exchange import Exchange, Request, Steps
from parallel_trainer.training.types.reduction import Gradient, GradientSum, TermGroup, Vectors, add_siblings, add_sums
from parallel_trainer.training.types.shards import Shard

Nodes = list[tuple[int, GradientSum]]
"""What a run of shards comes to in the reduction tree: its highest nodes, each with the number of its batch."""


class Way(Protocol):
    def sums(self, shards: Sequence[Shard]) -> Nodes:
        """Compute a run of neighbouring training shards, which may span batches.

        A way gets the whole run, and may take its shards in turn or side by side. Only the tree's order is fixed.
        """


class Eager:
    def __init__(self, passes: ShardPasses, vectors: Vectors) -> None:
        self.passes, self.vectors = passes, vectors
        self.results = ShardResults(passes.fold, passes.flat_model)
        self.suspender = Suspender(passes)
        self._add = functools.partial(add_sums, layout=passes.flat_model.layout, pool=vectors)
        self._by_phase = phase_parameters(passes.fold.config, passes.flat_model.module)

    def sums(self, shards: Sequence[Shard]) -> Nodes:
        return self.add_leaves(shards, self.leaf)

    def add_leaves(self, shards: Sequence[Shard], leaf: Callable[[Shard], GradientSum]) -> Nodes:
        """Ask for each shard's leaf in turn, and add siblings as soon as both are there."""
        runs = itertools.groupby(shards, operator.attrgetter("batch", "shards_in_batch"))
        return [
            (batch, node) for (batch, leaves), run in runs for node in add_siblings(map(leaf, run), leaves, self._add)
        ]

    def steps(self, shard: Shard, given: Given | None = None) -> Steps[GradientSum]:
        """As `leaf`, for any shard: also for one that exchanges values with the others."""
        if not shard.exchanges:
            return self.leaf(shard, given)
        if given is None and not self.passes.fold.config.sequences:
            given = self.passes.given(shard)  # the user's data may be tied to this thread, as SQLite's is
        return (yield from self.suspender.run(functools.partial(self.leaf, shard, given), len(shard.rows)))

    def leaf(self, shard: Shard, given: Given | None = None, exchange: Exchange | None = None) -> GradientSum:
        gradients, captured = self.train(shard, counts, given, exchange)
        synchronize(self.passes.device)
        return self.results.read(captured).with_gradients_of(gradients)

    def train(
        self, shard: Shard, counts: Callable[[Term], bool], given: Given | None = None, exchange: Exchange | None = None
    ) -> tuple[GradientSum, Captured]:
        """Return a node that holds the gradients of the terms that count, and the rest, which is yet to be read."""
        fold, flat_model, node, passes = self.passes.fold, self.passes.flat_model, None, []
        begin_norms(fold, flat_model, exchange)
        for done in self.passes.forward(shard, given):
            own = self._backward(shard, objectives(fold, flat_model, shard, done, counts, exchange))
            node = own if node is None else self._add(node, own)
            passes.append(done)
        assert node is not None
        return node, self.results.capture(shard, passes)

    def take_gradient(self) -> Gradient:
        """Move the parameters' gradients into a flat vector."""
        vector, mask, views, found = self.vectors.take(), 0, [], []
        for index, (parameter, view) in enumerate(zip(self.passes.flat_model.parameters, vector.views, strict=True)):
            gradient = parameter.grad
            if gradient is not None:
                parameter.grad = None
                mask |= 1 << index
                views.append(view)
                found.append(gradient.to_dense() if gradient.is_sparse else gradient)
        if found:
            private_api.foreach_copy(views, found)
        return Gradient(vector, mask)

    def _backward(self, shard: Shard, groups: dict[TermGroup, Tensor]) -> GradientSum:
        node = GradientSum.leaf(shard.position, {})
        trained = [one for one in self._by_phase[shard.phase] if one.requires_grad] if self._by_phase else None
        if trained == []:
            return node
        for count, (group, total) in enumerate(groups.items(), 1):
            try:
                total.backward(retain_graph=count < len(groups), inputs=trained)
            except Exception as error:
                error.add_note(f"Raised in the backward pass of {shard}.")
                add_hints(error, self.passes.fold.config)
                raise
            node.gradients[group] = self.take_gradient()
        return node


def begin_norms(fold: Fold, flat_model: FlatModel, exchange: Exchange | None) -> None:
    flat_model.batch_norms.shard = ShardNorms(exchange if joins_batch_norm(fold, flat_model) else None)


def objectives(
    fold: Fold,
    flat_model: FlatModel,
    shard: Shard,
    done: Pass,
    counts: Callable[[Term], bool],
    exchange: Exchange | None,
) -> dict[TermGroup, Tensor]:
    """Return the sums to take the gradient of, after a forward pass."""
    if exchange is None:
        return term_groups(done.terms, counts)
    norms = flat_model.batch_norms.shard
    anchors, norms.anchors = norms.anchors, []
    if fold.config.joins_shards:
        return shard_objective(done, len(shard.rows), exchange)
    groups = term_groups(done.terms, counts)
    # A shard without a valid target has no loss, but its rows have moved the others' through BatchNorm's moments.
    of_all = exchange(Request("terms", None, list(groups), [])) if anchors else []
    if not of_all:
        return groups
    anchor = torch.stack(anchors).sum()
    return {group: groups[group] + anchor if group in groups else anchor for group in of_all}


def counts(term: Term) -> bool:
    """Tell a term with something to add from the 0, or 0/0, of a shard that has no valid target."""
    return (isinstance(term.weight, int | float) and term.weight > 0) or any(term.read())
