"""A shard's forward passes, as a pure function of the published weights and buffers, its rows and its address."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from parallel_trainer.support.seeds import Purpose, seed_globals, seed_torch
from parallel_trainer.support.transfers import upload
from parallel_trainer.training.fold.fold import Fold, set_epoch_hooks
from parallel_trainer.training.fold.freezing import always_frozen, refuse_unfrozen
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.passes.bptt import reader_for, unroll
from parallel_trainer.training.passes.forward import Given, Pass, explaining_errors, precision, shard_pass
from parallel_trainer.training.types import hooks
from parallel_trainer.training.types.shards import Clock, Shard, Subset


class ShardPasses:
    """`before_shard` is told of each shard, and may raise to abandon the work."""

    def __init__(self, fold: Fold, flat_model: FlatModel, before_shard: Callable[[Shard], None], clock: Clock) -> None:
        self.fold, self.flat_model = fold, flat_model
        self.device = flat_model.weights.device
        self.reader = reader_for(fold, self.device)
        self.epoch: int | None = None
        """The epoch that the model has been set to."""
        self.trainable = _trainable(flat_model)
        """Which parameters required a gradient as that epoch began."""
        self._before_shard, self._clock = before_shard, clock
        self._always_frozen = always_frozen(fold.config, flat_model)

    def forward(self, shard: Shard, given: Given | None = None) -> Iterator[Pass]:
        """Yield the shard's passes: one, unless backpropagation through time is truncated.

        With `given`, the shard has been begun already.
        """
        trial, module = self.fold.trial, self.flat_model.module
        seed = 0 if given else self._begin(shard)
        versions = self.flat_model.versions()
        in_precision = functools.partial(precision, trial, self.device.type, caches=not shard.exchanges)
        if trial.config.sequences:
            with explaining_errors(shard, trial.config):
                read = functools.partial(self._read, seed=seed)
                for done in unroll(trial, module, shard, read, in_precision):
                    self._refuse_changes(versions)
                    yield done
            return
        given = given or self._given(shard, seed)
        with explaining_errors(shard, trial.config):
            with in_precision():
                done = shard_pass(self.fold, module, given, shard)
            self._refuse_changes(versions)
        yield done

    def given(self, shard: Shard) -> Given:
        """Begin a shard, and return what its forward pass is to be given."""
        return self._given(shard, self._begin(shard))

    def given_after_trace(self, shard: Shard) -> Given:
        """As `given`, for a training shard of the same epoch, if no code of the user's runs, or has since the last."""
        self._before_shard(shard)
        return self._given(shard, 0)

    def resume(self, shard: Shard) -> None:
        """Call it before a shard that has waited goes on."""
        self._before_shard(shard)
        use_threads(self.fold.config.train.math_threads)
        if hooks.active is not None:
            hooks.active.resume(shard)

    def reset(self, shard: Shard) -> None:
        """Leave nothing of earlier shards in the model."""
        self._before_shard(shard)
        if shard.epoch != self.epoch:
            set_epoch_hooks(self.fold, self.flat_model, shard.epoch)
            self.epoch, self.trainable = shard.epoch, _trainable(self.flat_model)
        self.flat_model.buffers.reset()
        self.flat_model.set_mode(shard.subset == Subset.TRAINING)
        use_threads(self.fold.config.train.math_threads)

    def _begin(self, shard: Shard) -> int:
        """Reset the model and seed the global generators. Returns a seed for other generators."""
        self.reset(shard)
        if shard.subset == Subset.TRAINING:
            return self.fold.seed(Purpose.TRAINING, shard.epochs_run, shard.batch, shard.position)
        return self.fold.seed(Purpose.EVALUATION, shard.epoch, shard.subset, shard.position)

    def _given(self, shard: Shard, seed: int) -> Given:
        trial = self.fold.trial
        with explaining_errors(shard, trial.config):
            pair, own = self._read(shard, seed), self.fold.row_weights(shard.subset, shard.rows)
        weights = None if own is None else upload(torch.tensor(own, dtype=trial.dtype), self.device)
        return Given(*pair, weights, len(shard.rows))

    def _read(self, shard: Shard, seed: int) -> tuple[Any, Any]:
        started = time.perf_counter()
        pair = self.reader.read(shard, seed)
        self._clock.reading += time.perf_counter() - started
        seed_pass(self.fold, shard)
        return pair

    def _refuse_changes(self, versions: list[int]) -> None:
        self.flat_model.refuse_writes(versions, "The forward pass")
        refuse_unfrozen(self._always_frozen)


def seed_pass(fold: Fold, shard: Shard) -> None:
    """What the model draws does not follow what reading has drawn. Phases read the same rows, and share no draw."""
    if shard.subset == Subset.TRAINING:
        seed = seed_globals if fold.config.phases else seed_torch
        seed(*fold.address(Purpose.PASS, shard.epochs_run, shard.batch, shard.position, shard.phase))


def joins_batch_norm(fold: Fold, flat_model: FlatModel) -> bool:
    return bool(flat_model.batch_norms.layers) and fold.config.train.batch_norm != "shard"


def use_threads(count: int) -> None:
    """Outside shards there is always one, since a sum's order follows their number."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def _trainable(flat_model: FlatModel) -> list[bool]:
    return [parameter.requires_grad for parameter in flat_model.parameters]
