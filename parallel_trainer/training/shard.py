"""One shard, as a pure function of the published weights and buffers, its rows and its address."""

import functools
import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.objectives.terms import Term, Totals, add_totals
from parallel_trainer.seeds import Purpose
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.layer_rules import by_parameter
from parallel_trainer.training.network import Network
from parallel_trainer.training.outputs import join, to_arrays
from parallel_trainer.training.partial import Gradient, Lane, Partial, Vectors, add_partials
from parallel_trainer.training.passes import Pass, forward
from parallel_trainer.training.reader import Reader
from parallel_trainer.training.scoring import shard_scores
from parallel_trainer.training.stacks.arithmetic import is_written_out
from parallel_trainer.training.stacks.single import Single
from parallel_trainer.training.tree import add_siblings
from parallel_trainer.training.unrolling import WindowReader, unroll
from parallel_trainer.training.work import Clock, Note, Scored, Shard, Subset


class Computer:
    """Computes shards in this process. `before_shard` is told of each, and may raise to abandon the work."""

    def __init__(
        self, fold: Fold, network: Network, vectors: Vectors, before_shard: Callable[[Shard], None], clock: Clock
    ) -> None:
        self.reader = (WindowReader if fold.config.sequences else Reader)(fold, network.weights.device)
        self._clock = clock
        self._fold = fold
        self._network = network
        self._vectors = vectors
        self._before_shard = before_shard
        self._add = functools.partial(add_partials, layout=network.layout, spent=vectors)
        autocast = functools.partial(torch.autocast, network.weights.device.type, torch.bfloat16)
        self._precision: Callable[[], Any] = autocast if fold.config.train.precision == "bfloat16" else nullcontext
        self._scores_training, self._streams = fold.config.train.metrics, fold.config.is_streaming
        self._single = Single(fold, network) if network.weights.is_cpu and is_written_out(fold.trial) else None
        self._epoch: int | None = None

    def sums(self, shards: Iterable[Shard], leaves: int) -> list[Partial]:
        """Compute neighbouring shards of a batch of `leaves` shards, and add them as far as the tree allows."""
        return add_siblings(map(self._train, shards), leaves, self._add)

    def evaluate(self, shard: Shard) -> Scored:
        with torch.no_grad():
            passes = list(self._passes(shard))
        self._network.batch_norms.collect()
        totals: Totals = {}
        for done in passes:
            add_totals(totals, _totals(done.terms))
        return (
            Scored(totals, None, None, {}) if shard.subset == Subset.LOSS_CHECK else self._scored(shard, passes, totals)
        )

    def _scored(self, shard: Shard, passes: list[Pass], totals: Totals) -> Scored:
        trial = self._fold.trial
        outputs, targets = join([to_arrays(p.output) for p in passes]), join([to_arrays(p.target) for p in passes])
        outputs, targets = self.reader.restore(shard, outputs, targets)
        if shard.subset == Subset.UNLABELLED or outputs is None:
            return Scored(totals, outputs, None, {})
        scores = shard_scores(trial, outputs, targets, len(shard.rows), trial.row_weights(shard.subset, shard.rows))
        return Scored(totals, outputs, targets if trial.config.evaluation.outputs else None, scores)

    def _train_written_out(self, shard: Shard) -> Partial:
        assert self._single is not None
        self._before_shard(shard)
        pair, gradient = self._read(shard, 0), Gradient(self._vectors.take(), self._network.layout.everything)
        total, outputs = self._single.compute(shard, pair, gradient.vector)
        diverged = None if math.isfinite(total[0]) else shard.place
        notes = (
            [Note(self._scored(shard, [Pass(outputs, pair[1], [])], {}).scores, None)] if self._scores_training else []
        )
        return Partial(shard.place, shard.place + 1, {"loss": total}, {("loss",): gradient}, [], {}, diverged, notes)

    def _train(self, shard: Shard) -> Partial:
        if self._single is not None:
            return self._train_written_out(shard)
        partial, passes = None, []
        for done in self._passes(shard):
            own = self._backward(shard, done.terms)
            partial = own if partial is None else self._add(partial, own)
            passes.append(done)
        assert partial is not None
        partial.moments, partial.buffers = self._network.batch_norms.collect(), self._network.buffers.changes()
        if self._scores_training or self._streams:
            scores = self._scored(shard, passes, {}).scores if self._scores_training else {}
            partial.notes = [Note(scores, to_arrays(passes[-1].state) if self._streams else None)]
        return partial

    def _backward(self, shard: Shard, terms: list[Term]) -> Partial:
        by_rows = tuple(sorted([term.name for term in terms if term.by_rows]))
        lanes: dict[Lane, list[Tensor]] = {}
        for term in terms:
            if term.total.requires_grad and _counts(term):
                lanes.setdefault(by_rows if term.by_rows else (term.name,), []).append(term.total)
        gradients = {}
        for count, (lane, sums) in enumerate(lanes.items(), 1):
            try:
                functools.reduce(operator.add, sums).backward(retain_graph=count < len(lanes))
            except Exception as error:
                error.add_note(f"Raised in the backward pass of {shard}.")
                raise
            gradients[lane] = self._take_gradient()
        totals = _totals(terms)  # only now, or a GPU would be waited for before its backward pass
        diverged = None if all(math.isfinite(total) for total, _ in totals.values()) else shard.place
        return Partial(shard.place, shard.place + 1, totals, gradients, [], {}, diverged, [])

    def _passes(self, shard: Shard) -> Iterator[Pass]:
        """Yield the shard's forward passes: one, unless time is cut into stretches."""
        trial, network, seed = self._fold.trial, self._network, self._begin(shard)
        versions = network.versions()
        try:
            if trial.config.sequences:
                yield from unroll(
                    trial, network.model, shard, functools.partial(self._read, seed=seed), self._precision
                )
            else:
                pair, own = self._read(shard, seed), trial.row_weights(shard.subset, shard.rows)
                weights = None if own is None else network.weights.new_tensor(own)
                with self._precision():
                    done = forward(trial, network.model, pair, len(shard.rows), weights, shard.subset)
                network.refuse_writes(versions, "The forward pass")
                yield done
                return
        except Exception as error:
            error.add_note(f"Raised in {shard}.")
            if trial.config.train.channels_last and "view size is not compatible" in str(error):
                error.add_note("Use .reshape in place of .view, or set train.channels_last to false.")
            raise
        network.refuse_writes(versions, "The forward pass")

    def _begin(self, shard: Shard) -> int:
        """Leave nothing of earlier shards in the model or the generators. Returns a seed for other generators."""
        self._before_shard(shard)
        fold, network, training = self._fold, self._network, shard.subset == Subset.TRAINING
        if shard.epoch != self._epoch:
            announce_epoch(fold, network, shard.epoch)
            self._epoch = shard.epoch
        network.buffers.reset()
        network.set_mode(training)
        if torch.get_num_threads() != 1:
            torch.set_num_threads(1)
        if training:
            return fold.seed(Purpose.TRAINING, shard.epochs_run, shard.batch, shard.place)
        return fold.seed(Purpose.EVALUATION, shard.epoch, shard.subset, shard.place)

    def _read(self, shard: Shard, seed: int) -> tuple[Any, Any]:
        started = time.perf_counter()
        pair = self.reader.read(shard, seed)
        self._clock.reading += time.perf_counter() - started
        return pair

    def _take_gradient(self) -> Gradient:
        """Move the parameters' gradients into a flat vector."""
        vector, mask, views, found = self._vectors.take(), 0, [], []
        for index, (parameter, view) in enumerate(zip(self._network.parameters, vector.views, strict=True)):
            if (gradient := parameter.grad) is not None:
                parameter.grad = None
                mask |= 1 << index
                views.append(view)
                found.append(gradient.to_dense() if gradient.is_sparse else gradient)
        if found:
            torch._foreach_copy_(views, found)
        return Gradient(vector, mask)


def announce_epoch(fold: Fold, network: Network, epoch: int) -> None:
    """Thaw the layers that are due, and call the model's `set_epoch`. What that does to buffers is not published."""
    for parameter, first_epoch in by_parameter(fold.config, network.model, "train_from_epoch").items():
        parameter.requires_grad_(epoch >= first_epoch)
    if callable(set_epoch := getattr(network.model, "set_epoch", None)):
        network.buffers.reset()
        versions = network.versions()
        fold.seed(Purpose.EPOCH, epoch)
        with torch.no_grad():
            set_epoch(epoch)
        network.refuse_writes(versions, "set_epoch")
        network.forget_mode()


def _totals(terms: list[Term]) -> Totals:
    return {term.name: (term.total.item() if _counts(term) else 0.0, term.weight) for term in terms}


def _counts(term: Term) -> bool:
    """Tell a term with something to add from the 0, or 0/0, of a shard that has no valid target."""
    return term.weight > 0 or abs(term.total.item()) > 0
