"""One shard, as a pure function of the published weights and buffers, its rows and its address."""

import functools
import math
import operator
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.errors import InputError, listing
from parallel_trainer.objectives.terms import Term, Totals, terms_of
from parallel_trainer.seeds import Purpose
from parallel_trainer.training.fold import Fold, call
from parallel_trainer.training.network import Network
from parallel_trainer.training.outputs import to_arrays
from parallel_trainer.training.partial import Gradient, Lane, Partial, Vectors, add_partials
from parallel_trainer.training.reader import Reader
from parallel_trainer.training.tree import add_siblings
from parallel_trainer.training.work import Clock, Scored, Shard, Subset


class Computer:
    """Computes shards in this process. `before_shard` is told of each, and may raise to abandon the work."""

    def __init__(
        self, fold: Fold, network: Network, vectors: Vectors, before_shard: Callable[[Shard], None], clock: Clock
    ) -> None:
        self.reader = Reader(fold, network.weights.device)
        self._clock = clock
        self._fold = fold
        self._network = network
        self._vectors = vectors
        self._before_shard = before_shard
        self._add = functools.partial(add_partials, layout=network.layout, spent=vectors)
        self._autocast = fold.config.train.precision == "bfloat16"
        self._epoch: int | None = None

    def sums(self, shards: Iterable[Shard], leaves: int) -> list[Partial]:
        """Compute neighbouring shards of a batch of `leaves` shards, and add them as far as the tree allows."""
        return add_siblings(map(self._train, shards), leaves, self._add)

    def evaluate(self, shard: Shard) -> Scored:
        with torch.no_grad():
            output, target, terms = self._forward(shard)
        self._network.batch_norms.collect()
        totals = {term.name: (term.total.item() if _counts(term) else 0.0, term.weight) for term in terms}
        if shard.subset == Subset.LOSS_CHECK:
            return Scored(totals, None, None)
        outputs, targets = self.reader.restore(shard, to_arrays(output), to_arrays(target))
        return Scored(totals, outputs, None if shard.subset == Subset.UNLABELLED else targets)

    def _train(self, shard: Shard) -> Partial:
        terms = self._forward(shard)[2]
        totals: Totals = {term.name: (0.0, term.weight) for term in terms}
        by_rows = tuple(sorted(term.name for term in terms if term.by_rows))
        lanes: dict[Lane, list[Tensor]] = {}
        for term in filter(_counts, terms):
            totals[term.name] = term.total.item(), term.weight
            if term.total.requires_grad:
                lanes.setdefault(by_rows if term.by_rows else (term.name,), []).append(term.total)
        gradients = {}
        for count, (lane, sums) in enumerate(lanes.items(), 1):
            try:
                functools.reduce(operator.add, sums).backward(retain_graph=count < len(lanes))
            except Exception as error:
                error.add_note(f"Raised in the backward pass of {shard}.")
                raise
            gradients[lane] = self._take_gradient()
        network = self._network
        return Partial(
            shard.place,
            shard.place + 1,
            totals,
            gradients,
            network.batch_norms.collect(),
            network.buffers.changes(),
            None if all(math.isfinite(total) for total, _ in totals.values()) else shard.place,
            [],
        )

    def _forward(self, shard: Shard) -> tuple[Any, Any, list[Term]]:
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
            seed = fold.seed(Purpose.TRAINING, shard.epochs_run, shard.batch, shard.place)
        else:
            seed = fold.seed(Purpose.EVALUATION, shard.epoch, shard.subset, shard.place)
        versions = network.versions()
        try:
            started = time.perf_counter()
            inputs, target = self.reader.read(shard, seed)
            self._clock.reading += time.perf_counter() - started
            with torch.autocast(network.weights.device.type, torch.bfloat16) if self._autocast else nullcontext():
                output = _field(call(network.model, inputs), fold.config.model.output)
                value = {} if shard.subset == Subset.UNLABELLED else fold.trial.loss(output, target)
        except Exception as error:
            error.add_note(f"Raised in {shard}.")
            raise
        network.refuse_writes(versions, "The forward pass")
        return output, target, terms_of(value, len(shard.rows))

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
    """Call the model's `set_epoch`, if it has one. What it does to buffers is not published."""
    if callable(set_epoch := getattr(network.model, "set_epoch", None)):
        network.buffers.reset()
        versions = network.versions()
        fold.seed(Purpose.EPOCH, epoch)
        with torch.no_grad():
            set_epoch(epoch)
        network.refuse_writes(versions, "set_epoch")
        network.forget_mode()


def _counts(term: Term) -> bool:
    """Tell a term with something to add from the 0, or 0/0, of a shard that has no valid target."""
    return term.weight > 0 or abs(term.total.item()) > 0


def _field(output: Any, field: str | int | None) -> Any:
    if field is None:
        return output
    try:
        by_key = isinstance(output, Mapping) or (isinstance(field, int) and not isinstance(output, Tensor))
        return output[field] if by_key else getattr(output, str(field))
    except (LookupError, AttributeError, TypeError):
        has = f" with {listing(output)}" if isinstance(output, Mapping) else ""
        message = f"model.output is {field!r}, but the model gives a {type(output).__name__}{has}. Correct it."
        raise InputError(message, "model.output") from None
