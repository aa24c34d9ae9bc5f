"""The reference way to a shard's gradient: the user's own code, and autograd. Every other way builds on it."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Protocol

from parallel_trainer.objectives.terms import Term
from parallel_trainer.support import private_api
from parallel_trainer.support.transfers import synchronize
from parallel_trainer.training.model.layer_rules import phase_parameters
from parallel_trainer.training.passes.forward import Given, term_groups
from parallel_trainer.training.passes.results import Captured, ShardResults
from parallel_trainer.training.passes.shard import ShardPasses
from parallel_trainer.training.types.reduction import Gradient, GradientSum, Vectors, add_siblings, add_sums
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

    def leaf(self, shard: Shard, given: Given | None = None) -> GradientSum:
        gradients, captured = self.train(shard, counts, given)
        synchronize(self.passes.device)
        return self.results.read(captured).with_gradients_of(gradients)

    def train(
        self, shard: Shard, counts: Callable[[Term], bool], given: Given | None = None
    ) -> tuple[GradientSum, Captured]:
        """Return a node that holds the gradients of the terms that count, and the rest, which is yet to be read."""
        node, passes = None, []
        for done in self.passes.forward(shard, given):
            own = self._backward(shard, done.terms, counts)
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

    def _backward(self, shard: Shard, terms: list[Term], counts: Callable[[Term], bool]) -> GradientSum:
        groups, node = term_groups(terms, counts), GradientSum.leaf(shard.position, {})
        trained = [one for one in self._by_phase[shard.phase] if one.requires_grad] if self._by_phase else None
        if trained == []:
            return node
        for count, (group, total) in enumerate(groups.items(), 1):
            try:
                total.backward(retain_graph=count < len(groups), inputs=trained)
            except Exception as error:
                error.add_note(f"Raised in the backward pass of {shard}.")
                raise
            node.gradients[group] = self.take_gradient()
        return node


def counts(term: Term) -> bool:
    """Tell a term with something to add from the 0, or 0/0, of a shard that has no valid target."""
    return (isinstance(term.weight, int | float) and term.weight > 0) or any(term.read())
