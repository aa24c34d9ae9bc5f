"""A fold's batches and shards, by their place in the run. The cuts depend on the config alone."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from parallel_trainer.config.sequences import Sampler
from parallel_trainer.data import samplers
from parallel_trainer.data.folds import FoldId
from parallel_trainer.data.samplers import WindowSampler, batch_cuts
from parallel_trainer.data.sequences.source import SequenceSource
from parallel_trainer.runtime.arrays import cut, cuts
from parallel_trainer.runtime.windows import Windows
from parallel_trainer.support.seeds import Purpose, generator_for
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.types.shards import Batch, Round, Shard, Subset


class Batches:
    """Passes over `rows`, each shuffled anew; or an endless stream, of which an epoch is the next batches."""

    def __init__(self, trial: Trial, fold: FoldId, rows: np.ndarray) -> None:
        self._trial, self._config, self._fold, self._rows = trial, trial.config, fold, rows
        self._sampler = trial.config.sampler or Sampler(name="permuted")
        self._stream = samplers.Stream(self._start_stream)

    @functools.cached_property
    def cuts(self) -> list[int]:
        return batch_cuts(len(self._rows), self._config.train)

    @functools.cached_property
    def per_epoch(self) -> int:
        train = self._config.train
        if not self._config.is_endless:
            return len(self.cuts) - 1
        if self._config.sequences:
            return train.epoch_size or self._window_sampler().batches_per_pass
        return train.epoch_size or math.ceil(len(self._rows) / train.batch_size)

    def shuffled(self, epochs_run: int) -> np.ndarray:
        """Return the rows in the order of one pass."""
        if not self._config.train.shuffle:
            return self._rows
        return generator_for(self._config.seed, Purpose.SHUFFLE, *self._fold.address, epochs_run).permutation(
            self._rows
        )

    def rounds(self, epoch: int, first_batch: int, epochs_run: int) -> Iterator[Round]:
        round_ = []
        for batch, drawn in enumerate(self._drawn(epochs_run, first_batch), first_batch):
            round_.append(self._shards(drawn, epoch, batch, epochs_run))
            if len(round_) == self._config.train.batches_per_round or batch + 1 == self.per_epoch:
                yield round_
                round_ = []

    def _shards(self, drawn: np.ndarray | Windows, epoch: int, batch: int, epochs_run: int) -> Batch:
        windows, rows = (drawn, drawn.frames[:, -1]) if isinstance(drawn, Windows) else (None, drawn)
        edges = cuts(len(rows), self._config.train.shard_size or 0, join_single=not self._config.is_streaming)
        return [
            Shard(
                0, epoch, batch, position, len(edges) - 1, rows[a:b], epochs_run, windows and windows.cut(slice(a, b))
            )
            for position, (a, b) in enumerate(itertools.pairwise(edges))
        ]

    def _drawn(self, epochs_run: int, first: int) -> Iterator[np.ndarray | Windows]:
        if self._config.is_endless:
            before = (epochs_run - 1) * self.per_epoch
            return (self._stream[before + batch] for batch in range(first, self.per_epoch))
        rows = self.shuffled(epochs_run) if first < self.per_epoch else self._rows
        return (rows[start:stop] for start, stop in itertools.pairwise(self.cuts[first:]))

    def _start_stream(self) -> Iterator[np.ndarray | Windows]:
        if self._config.sequences:
            return self._window_sampler().batches()
        rows, size, rng = self._rows, self._config.train.batch_size, self._rng()
        if self._sampler.name == "balanced":
            targets = self._trial.source.description.targets
            return samplers.balanced(rows, size, rng, targets, self._sampler.background_weight)
        if self._sampler.replacement:
            return samplers.with_replacement(rows, size, rng)
        return samplers.passes(rows, size, rng if self._config.train.shuffle else None)

    def _window_sampler(self) -> WindowSampler:
        source, train, sequences = self._trial.source, self._config.train, self._config.sequences
        assert isinstance(source, SequenceSource) and sequences is not None
        targets, rng = source.description.targets, self._rng()
        return WindowSampler(
            self._sampler,
            source.cutter,
            sequences.boundary,
            self._rows,
            train.batch_size,
            targets,
            rng,
            train.shuffle,
        )

    def _rng(self) -> np.random.Generator:
        return generator_for(self._config.seed, Purpose.SAMPLER, *self._fold.address)


def evaluation_shards(trial: Trial, subset: Subset, rows: np.ndarray, epoch: int) -> list[Shard]:
    """A stream is scored with its state carried from a video's start, so each video is one shard."""
    groups = trial.source_of(subset).description.groups
    if trial.config.is_streaming and groups is not None:
        pieces = np.split(rows, np.flatnonzero(groups[rows[1:]] != groups[rows[:-1]]) + 1)
    else:
        pieces = cut(rows, trial.config.evaluation.shard_size)
    return [Shard(subset, epoch, 0, at, len(pieces), piece) for at, piece in enumerate(pieces)]
