"""One shard, as a pure function of the published weights and buffers, its rows and its address."""

import functools
import math
import operator
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from parallel_trainer import private_api
from parallel_trainer.objectives.terms import Term, Totals, add_totals
from parallel_trainer.seeds import Purpose
from parallel_trainer.training.evaluation.metrics import shard_scores
from parallel_trainer.training.evaluation.outputs import join, to_arrays
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.model.layer_rules import by_parameter
from parallel_trainer.training.protocol import Clock, Scored, Shard, ShardExtras, Subset
from parallel_trainer.training.reduction.gradient_sum import Gradient, GradientSum, TermGroup, Vectors, add_sums
from parallel_trainer.training.reduction.tree import add_siblings
from parallel_trainer.training.shard.bptt import WindowReader, unroll
from parallel_trainer.training.shard.forward import Pass, forward
from parallel_trainer.training.shard.reader import Reader
from parallel_trainer.training.stacked_mlp.eligibility import has_manual_backward
from parallel_trainer.training.stacked_mlp.single import SingleShard


class ShardRunner:
    """Computes shards in this process. `before_shard` is told of each, and may raise to abandon the work."""

    def __init__(
        self, fold: Fold, flat_model: FlatModel, vectors: Vectors, before_shard: Callable[[Shard], None], clock: Clock
    ) -> None:
        self.reader = (WindowReader if fold.config.sequences else Reader)(fold, flat_model.weights.device)
        self._clock = clock
        self._fold = fold
        self._flat_model = flat_model
        self._vectors = vectors
        self._before_shard = before_shard
        self._add = functools.partial(add_sums, layout=flat_model.layout, pool=vectors)
        autocast = functools.partial(torch.autocast, flat_model.weights.device.type, torch.bfloat16)
        self._precision: Callable[[], Any] = autocast if fold.config.train.precision == "bfloat16" else nullcontext
        self._scores_training, self._streams = fold.config.train.metrics, fold.config.is_streaming
        self._single = (
            SingleShard(fold, flat_model) if flat_model.weights.is_cpu and has_manual_backward(fold.trial) else None
        )
        self._epoch: int | None = None

    def sums(self, shards: Iterable[Shard], leaves: int) -> list[GradientSum]:
        """Compute neighbouring shards of a batch of `leaves` shards, and add them as far as the tree allows."""
        return add_siblings(map(self._train, shards), leaves, self._add)

    def evaluate(self, shard: Shard) -> Scored:
        with torch.no_grad():
            passes = list(self._passes(shard))
        self._flat_model.batch_norms.collect()
        totals: Totals = {}
        for done in passes:
            add_totals(totals, _totals(done.terms))
        return self._scored(shard, passes, totals)

    def _scored(self, shard: Shard, passes: list[Pass], totals: Totals) -> Scored:
        trial = self._fold.trial
        outputs, targets = join([to_arrays(p.output) for p in passes]), join([to_arrays(p.target) for p in passes])
        outputs, targets = self.reader.restore(shard, outputs, targets)
        if shard.subset == Subset.UNLABELLED or outputs is None:
            return Scored(totals, outputs, None, {})
        scores = shard_scores(trial, outputs, targets, len(shard.rows), trial.row_weights(shard.subset, shard.rows))
        return Scored(totals, outputs, targets if trial.config.evaluation.outputs else None, scores)

    def _train_manual_backward(self, shard: Shard) -> GradientSum:
        assert self._single is not None
        self._before_shard(shard)
        pair, gradient = self._read(shard, 0), Gradient(self._vectors.take(), self._flat_model.layout.everything)
        total, outputs = self._single.compute(shard, pair, gradient.vector)
        diverged = None if math.isfinite(total[0]) else shard.position
        extras = (
            [ShardExtras(self._scored(shard, [Pass(outputs, pair[1], [])], {}).scores, None)]
            if self._scores_training
            else []
        )
        return GradientSum(
            shard.position, shard.position + 1, {"loss": total}, {("loss",): gradient}, [], {}, diverged, extras
        )

    def _train(self, shard: Shard) -> GradientSum:
        if self._single is not None:
            return self._train_manual_backward(shard)
        node, passes = None, []
        for done in self._passes(shard):
            own = self._backward(shard, done.terms)
            node = own if node is None else self._add(node, own)
            passes.append(done)
        assert node is not None
        node.moments, node.buffers = self._flat_model.batch_norms.collect(), self._flat_model.buffers.changes()
        if self._scores_training or self._streams:
            scores = self._scored(shard, passes, {}).scores if self._scores_training else {}
            node.extras = [ShardExtras(scores, to_arrays(passes[-1].state) if self._streams else None)]
        return node

    def _backward(self, shard: Shard, terms: list[Term]) -> GradientSum:
        by_rows = tuple(sorted([term.name for term in terms if term.by_rows]))
        groups: dict[TermGroup, list[Tensor]] = {}
        for term in terms:
            if term.total.requires_grad and _counts(term):
                groups.setdefault(by_rows if term.by_rows else (term.name,), []).append(term.total)
        gradients = {}
        for count, (group, sums) in enumerate(groups.items(), 1):
            try:
                functools.reduce(operator.add, sums).backward(retain_graph=count < len(groups))
            except Exception as error:
                error.add_note(f"Raised in the backward pass of {shard}.")
                raise
            gradients[group] = self._take_gradient()
        totals = _totals(terms)  # only now, or a GPU would be waited for before its backward pass
        diverged = None if all(math.isfinite(total) for total, _ in totals.values()) else shard.position
        return GradientSum(shard.position, shard.position + 1, totals, gradients, [], {}, diverged, [])

    def _passes(self, shard: Shard) -> Iterator[Pass]:
        """Yield the shard's forward passes: one, unless backpropagation through time is truncated."""
        trial, flat_model, seed = self._fold.trial, self._flat_model, self._begin(shard)
        versions = flat_model.versions()
        try:
            if trial.config.sequences:
                yield from unroll(
                    trial, flat_model.module, shard, functools.partial(self._read, seed=seed), self._precision
                )
            else:
                pair, own = self._read(shard, seed), trial.row_weights(shard.subset, shard.rows)
                weights = None if own is None else flat_model.weights.new_tensor(own)
                with self._precision():
                    done = forward(trial, flat_model.module, pair, len(shard.rows), weights, shard.subset)
                flat_model.refuse_writes(versions, "The forward pass")
                yield done
                return
        except Exception as error:
            error.add_note(f"Raised in {shard}.")
            if trial.config.train.channels_last and "view size is not compatible" in str(error):
                error.add_note("Use .reshape in place of .view, or set train.channels_last to false.")
            if re.search("desired output type Long|Found dtype Long but expected", str(error)):
                error.add_note("Class indices are integers. For the labels as floats, set data.encode_labels to false.")
            raise
        flat_model.refuse_writes(versions, "The forward pass")

    def _begin(self, shard: Shard) -> int:
        """Leave nothing of earlier shards in the model or the generators. Returns a seed for other generators."""
        self._before_shard(shard)
        fold, flat_model, training = self._fold, self._flat_model, shard.subset == Subset.TRAINING
        if shard.epoch != self._epoch:
            set_epoch_hooks(fold, flat_model, shard.epoch)
            self._epoch = shard.epoch
        flat_model.buffers.reset()
        flat_model.set_mode(training)
        if torch.get_num_threads() != 1:
            torch.set_num_threads(1)
        if training:
            return fold.seed(Purpose.TRAINING, shard.epochs_run, shard.batch, shard.position)
        return fold.seed(Purpose.EVALUATION, shard.epoch, shard.subset, shard.position)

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
                mask |= 1 << index
                views.append(view)
                found.append(gradient.to_dense() if gradient.is_sparse else gradient)
        if found:
            private_api.foreach_copy(views, found)
        return Gradient(vector, mask)


def set_epoch_hooks(fold: Fold, flat_model: FlatModel, epoch: int) -> None:
    """Unfreeze the layers that are due, and call the model's `set_epoch`. Its changes to buffers are not published."""
    for parameter, first_epoch in by_parameter(fold.config, flat_model.module, "train_from_epoch").items():
        parameter.requires_grad_(epoch >= first_epoch)
    if callable(set_epoch := getattr(flat_model.module, "set_epoch", None)):
        flat_model.buffers.reset()
        versions = flat_model.versions()
        fold.seed(Purpose.EPOCH, epoch)
        with torch.no_grad():
            set_epoch(epoch)
        flat_model.refuse_writes(versions, "set_epoch")
        flat_model.forget_mode()


def _totals(terms: list[Term]) -> Totals:
    return {term.name: (term.total.item() if _counts(term) else 0.0, term.weight) for term in terms}


def _counts(term: Term) -> bool:
    """Tell a term with something to add from the 0, or 0/0, of a shard that has no valid target."""
    return term.weight > 0 or abs(term.total.item()) > 0
