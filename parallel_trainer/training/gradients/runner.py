"""One shard, as a pure function of the published weights and buffers, its rows and its address."""

import functools
import itertools
import operator
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from parallel_trainer.objectives.terms import Term
from parallel_trainer.support import private_api
from parallel_trainer.support.seeds import Purpose, seed_torch
from parallel_trainer.support.transfers import synchronize, upload
from parallel_trainer.training.fold.fold import Fold, set_epoch_hooks
from parallel_trainer.training.fold.freezing import thawed_error
from parallel_trainer.training.gradients.trace.traced import Replayer, why_not_traced
from parallel_trainer.training.gradients.two_pass import KeptGraphs, pull_back
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.model.layer_rules import phase_parameters
from parallel_trainer.training.passes.bptt import reader_for, unroll
from parallel_trainer.training.passes.forward import Given, Pass, explaining_errors, precision, shard_pass, term_groups
from parallel_trainer.training.passes.pieces import piece_of
from parallel_trainer.training.passes.results import Captured, Figures
from parallel_trainer.training.types import hooks
from parallel_trainer.training.types.reduction import Gradient, GradientSum, Vectors, add_siblings, add_sums
from parallel_trainer.training.types.shards import Clock, Scored, Shard, ShardExtras, Subset


class ShardRunner:
    """Computes shards in this process. `before_shard` is told of each, and may raise to abandon the work."""

    def __init__(
        self, fold: Fold, flat_model: FlatModel, vectors: Vectors, before_shard: Callable[[Shard], None], clock: Clock
    ) -> None:
        self._device = flat_model.weights.device
        self.reader = reader_for(fold, self._device)
        self._clock = clock
        self._fold = fold
        self._flat_model = flat_model
        self._vectors = vectors
        self._before_shard = before_shard
        self._add = functools.partial(add_sums, layout=flat_model.layout, pool=vectors)
        self._precision = functools.partial(precision, fold.trial, self._device.type)
        self._figures = Figures(fold, flat_model)
        self._reads_once = not flat_model.weights.is_cpu and hooks.active is None and not fold.config.joins_shards
        has_own_metric = any(metric.per_row and not metric.is_built_in for metric, _ in fold.trial.metrics)
        self._reads_scores_once = self._reads_once and not has_own_metric
        self._epoch: int | None = None
        self._graphs = KeptGraphs(flat_model.module)
        self._by_phase = phase_parameters(fold.config, flat_model.module)
        self._replayer = self._new_replayer()
        data = fold.config.data
        # Then a replay leaves nothing to be reset, seeded or looked at again before the next shard of its run.
        self._runs_only_the_model = not (data.dataset or data.collate or data.transform or fold.config.train.metrics)

    def sums(self, shards: Sequence[Shard]) -> list[tuple[int, GradientSum]]:
        """Compute a run of shards, which may span batches. Return its nodes of the tree, each with its batch."""
        if self._replayer is not None:
            self._replayer.is_sure = False
        try:
            if self._reads_once and (nodes := self._sums_read_once(shards)) is not None:
                return nodes
            return self._added(shards, self._leaf)
        finally:
            _use_threads(1)

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        try:
            return self._scores(shards)
        finally:
            _use_threads(1)

    def _scores(self, shards: Sequence[Shard]) -> list[Scored]:
        """On a GPU, read them all after one wait; unless a user's metric, which may draw, must follow its shard."""
        if not self._reads_scores_once:
            return [self._figures.scored(shard, self._evaluate(shard)) for shard in shards]
        unread = [[self._figures.downloaded(done, outputs=True) for done in self._evaluate(shard)] for shard in shards]
        synchronize(self._device)
        return list(map(self._figures.scored, shards, unread))

    @property
    def why_not_traced(self) -> str | None:
        return self._replayer.refusal if self._replayer else why_not_traced(self._fold, self._flat_model)

    def given(self, shard: Shard) -> Given:
        """Begin a shard, and return what its forward pass is to be given."""
        return self._given(shard, self._begin(shard))

    def _evaluate(self, shard: Shard) -> list[Pass]:
        with torch.no_grad():
            passes = list(self._passes(shard))
        self._flat_model.batch_norms.take_calls()
        return passes

    def _added(self, shards: Sequence[Shard], leaf: Callable[[Shard], GradientSum]) -> list[tuple[int, GradientSum]]:
        runs = itertools.groupby(shards, operator.attrgetter("batch", "shards_in_batch"))
        return [
            (batch, node) for (batch, leaves), run in runs for node in add_siblings(map(leaf, run), leaves, self._add)
        ]

    def _leaf(self, shard: Shard) -> GradientSum:
        if shard.joined is not None:
            return self._outputs(shard) if shard.joined.gradients is None else self._pulled_back(shard)
        if self._replayer is None or self._replayer.refusal:
            return self._eager_leaf(shard)
        if self._runs_only_the_model and self._replayer.is_sure and shard.epoch == self._epoch:
            self._before_shard(shard)
            seed_torch(
                self._fold.config.seed, Purpose.TRAINING, *self._fold.id, shard.epochs_run, shard.batch, shard.position
            )
            return self._replayer.leaf(shard, self._given(shard, 0), functools.partial(self._eager_leaf, shard))
        given, self._replayer.is_sure = self.given(shard), False
        return self._replayer.leaf(shard, given, functools.partial(self._eager_leaf, shard, given))

    def _eager_leaf(self, shard: Shard, given: Given | None = None) -> GradientSum:
        gradients, captured = self._train(shard, given)
        synchronize(self._device)
        return self._figures.read(captured).with_gradients_of(gradients)

    def _outputs(self, shard: Shard) -> GradientSum:
        """The first pass for a whole-batch loss. It builds a graph in any case, which may decide the kernels."""
        with self._graphs.first_pass(shard):
            (done,) = self._passes(shard)
        captured, (piece, tensors) = self._figures.capture(shard, [done]), piece_of(*done[:2], len(shard.rows))
        synchronize(self._device)
        node = self._figures.read(captured)
        node.extras = [(node.extras or [ShardExtras({}, None)])[0]._replace(unscored=piece)]
        if not node.buffers:  # or the next shard would overwrite what the graph may hold
            self._graphs.keep(shard, tensors)
        return node

    def _pulled_back(self, shard: Shard) -> GradientSum:
        assert shard.joined is not None and shard.joined.gradients is not None
        if (tensors := self._graphs.take(shard)) is None:
            (done,) = self._passes(shard)
            tensors = piece_of(*done[:2], len(shard.rows))[1]
        else:
            self._reset(shard)
        self._fold.seed(Purpose.BACKWARD, shard.epochs_run, shard.batch, shard.position)
        with explaining_errors(f"the backward pass of {shard}", self._fold.config):
            pull_back(tensors, shard.joined.gradients)
        self._flat_model.batch_norms.take_calls()
        return GradientSum(shard.position, shard.position + 1, {}, {(): self._take_gradient()}, [], {}, None, [])

    def _new_replayer(self) -> Replayer | None:
        if why_not_traced(self._fold, self._flat_model):
            return None
        return Replayer(self._fold, self._flat_model, self._vectors, self._figures)

    def _sums_read_once(self, shards: Sequence[Shard]) -> list[tuple[int, GradientSum]] | None:
        """Add the gradients as they come, and all else in the same tree after one wait for the GPU.

        That takes every term of the loss to count. If one does not, return None, and look at each from now on.
        """
        unread: deque[Captured] = deque()

        def gradients_only(shard: Shard) -> GradientSum:
            gradients, captured = self._train(shard)
            unread.append(captured)
            return gradients

        nodes = self._added(shards, gradients_only)
        synchronize(self._device)
        if all(
            _counts(term) for captured in unread for done in captured.passes for term in done.terms if term.is_trained
        ):
            rest = self._added(shards, lambda shard: self._figures.read(unread.popleft()))
            return [(batch, node.with_gradients_of(own)) for (batch, node), (_, own) in zip(rest, nodes, strict=True)]
        self._reads_once = False
        for vector, _ in [gradient for _, node in nodes for gradient in node.gradients.values()]:
            self._vectors.release(vector)
        return None

    def _train(self, shard: Shard, given: Given | None = None) -> tuple[GradientSum, Captured]:
        """Return a node that holds the shard's gradients alone, and the rest."""
        node, passes = None, []
        for done in self._passes(shard, given):
            own = self._backward(shard, done.terms)
            node = own if node is None else self._add(node, own)
            passes.append(done)
        assert node is not None
        return node, self._figures.capture(shard, passes)

    def _backward(self, shard: Shard, terms: list[Term]) -> GradientSum:
        groups, gradients = term_groups(terms) if self._reads_once else term_groups(terms, _counts), {}
        trained = [one for one in self._by_phase[shard.phase] if one.requires_grad] if self._by_phase else None
        for count, (group, total) in enumerate(groups.items() if trained != [] else (), 1):
            try:
                total.backward(retain_graph=count < len(groups), inputs=trained)
            except Exception as error:
                error.add_note(f"Raised in the backward pass of {shard}.")
                raise
            gradients[group] = self._take_gradient()
        return GradientSum(shard.position, shard.position + 1, {}, gradients, [], {}, None, [])

    def _passes(self, shard: Shard, given: Given | None = None) -> Iterator[Pass]:
        """Yield the shard's forward passes: one, unless backpropagation through time is truncated."""
        trial, flat_model = self._fold.trial, self._flat_model
        seed = 0 if given else self._begin(shard)
        versions = flat_model.versions()
        if trial.config.sequences:
            with explaining_errors(shard, trial.config):
                read = functools.partial(self._read, seed=seed)
                yield from unroll(trial, flat_model.module, shard, read, self._precision)
            flat_model.refuse_writes(versions, "The forward pass")
            return
        given = given or self._given(shard, seed)
        with explaining_errors(shard, trial.config):
            with self._precision():
                done = shard_pass(self._fold, flat_model.module, given, shard)
            flat_model.refuse_writes(versions, "The forward pass")
        yield done

    def _given(self, shard: Shard, seed: int) -> Given:
        trial = self._fold.trial
        with explaining_errors(shard, trial.config):
            pair, own = self._read(shard, seed), trial.row_weights(shard.subset, shard.rows)
        weights = None if own is None else upload(torch.tensor(own, dtype=trial.dtype), self._device)
        return Given(*pair, weights, len(shard.rows))

    def _begin(self, shard: Shard) -> int:
        """Leave nothing of earlier shards in the model or the generators. Returns a seed for other generators."""
        self._reset(shard)
        if shard.subset == Subset.TRAINING:
            return self._fold.seed(Purpose.TRAINING, shard.epochs_run, shard.batch, shard.position)
        return self._fold.seed(Purpose.EVALUATION, shard.epoch, shard.subset, shard.position)

    def _reset(self, shard: Shard) -> None:
        self._before_shard(shard)
        fold, flat_model = self._fold, self._flat_model
        if shard.epoch != self._epoch:
            trained = [parameter.requires_grad for parameter in flat_model.parameters]
            set_epoch_hooks(fold, flat_model, shard.epoch)
            self._epoch = shard.epoch
            if trained != [parameter.requires_grad for parameter in flat_model.parameters]:
                self._replayer = self._new_replayer()
        flat_model.buffers.reset()
        flat_model.set_mode(shard.subset == Subset.TRAINING)
        _use_threads(fold.config.train.math_threads)

    def _read(self, shard: Shard, seed: int) -> tuple[Any, Any]:
        started = time.perf_counter()
        pair = self.reader.read(shard, seed)
        self._clock.reading += time.perf_counter() - started
        return pair

    def _take_gradient(self) -> Gradient:
        """Move the parameters' gradients into a flat vector."""
        vector, mask, views, found = self._vectors.take(), 0, [], []
        for index, (parameter, view) in enumerate(zip(self._flat_model.parameters, vector.views, strict=True)):
            if (gradient := parameter.grad) is not None:
                parameter.grad = None
                if view.numel() != gradient.numel():
                    raise thawed_error(self._flat_model.layout.names[index])
                mask |= 1 << index
                views.append(view)
                found.append(gradient.to_dense() if gradient.is_sparse else gradient)
        if found:
            private_api.foreach_copy(views, found)
        return Gradient(vector, mask)


def _use_threads(count: int) -> None:
    """Outside shards there is always one, since a sum's order follows their number."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def _counts(term: Term) -> bool:
    """Tell a term with something to add from the 0, or 0/0, of a shard that has no valid target."""
    return (isinstance(term.weight, int | float) and term.weight > 0) or any(term.read())
