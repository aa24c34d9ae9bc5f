"""One fold of one trial: its rows, its preprocessing, its initial model and its rounds."""

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from parallel_trainer.config.schema import Config
from parallel_trainer.data import samplers
from parallel_trainer.data.batches import batch_cuts, cut
from parallel_trainer.data.folds import FoldId, FoldRows
from parallel_trainer.data.source import Scalings
from parallel_trainer.errors import InputError, listing
from parallel_trainer.models.info import ModelInfo
from parallel_trainer.parts.library import takes
from parallel_trainer.seeds import Purpose, generator_for, seed_globals
from parallel_trainer.training.layer_rules import matching as matching
from parallel_trainer.training.model_edits import edit_model
from parallel_trainer.training.trial import Trial
from parallel_trainer.training.work import Round, Shard, Subset


@dataclass(frozen=True)
class Fold:
    trial: Trial
    id: FoldId
    rows: FoldRows
    scalings: Scalings
    scratch: Path | None = None  # where outputs that outgrow memory wait. Default: the system's temporary folder
    output_bytes: dict[int, int] = field(default_factory=dict)  # by subset, of the largest shard evaluated so far

    @property
    def config(self) -> Config:
        return self.trial.config

    def seed(self, purpose: Purpose, *place: int) -> int:
        """Seed the global generators from an address within this fold. The trial is never part of it."""
        return seed_globals(self.trial.config.seed, purpose, *self.id, *place)

    @functools.cached_property
    def batch_cuts(self) -> list[int]:
        return batch_cuts(len(self.rows.train), self.config.train)

    @functools.cached_property
    def batches_per_epoch(self) -> int:
        train = self.config.train
        if self.config.is_endless:
            return train.epoch_size or math.ceil(len(self.rows.train) / train.batch_size)
        return len(self.batch_cuts) - 1

    def rounds(self, epoch: int, first_batch: int = 0, epochs_run: int | None = None) -> Iterator[Round]:
        """Yield an epoch's rounds, from `first_batch` on. An epoch that is run again gets other batches."""
        train, epochs_run, round_ = self.config.train, epochs_run or epoch, []
        for batch, rows in enumerate(self._batches(epochs_run, first_batch), first_batch):
            pieces = cut(rows, train.shard_size or 0)
            round_.append([Shard(0, epoch, batch, at, len(pieces), own, epochs_run) for at, own in enumerate(pieces)])
            if len(round_) == train.batches_per_round or batch + 1 == self.batches_per_epoch:
                yield round_
                round_ = []

    def shuffled(self, epochs_run: int) -> np.ndarray:
        """Return the training rows in the order of one pass."""
        if not self.config.train.shuffle:
            return self.rows.train
        return generator_for(self.config.seed, Purpose.SHUFFLE, *self.id, epochs_run).permutation(self.rows.train)

    def _batches(self, epochs_run: int, first: int) -> Iterator[np.ndarray]:
        if self.config.is_endless:
            before = (epochs_run - 1) * self.batches_per_epoch
            return (self._stream[before + batch] for batch in range(first, self.batches_per_epoch))
        rows = self.shuffled(epochs_run)
        return (rows[start:stop] for start, stop in itertools.pairwise(self.batch_cuts[first:]))

    @functools.cached_property
    def _stream(self) -> samplers.Stream[np.ndarray]:
        config, rows, size = self.config, self.rows.train, self.config.train.batch_size

        def start() -> Iterator[np.ndarray]:
            chance = generator_for(config.seed, Purpose.SAMPLER, *self.id)
            if config.sampler and config.sampler.name == "balanced":
                targets = self.trial.source.description.targets
                return samplers.balanced(rows, size, chance, targets, config.sampler.background_weight)
            if config.sampler and config.sampler.replacement:
                return samplers.with_replacement(rows, size, chance)
            return samplers.passes(rows, size, chance if config.train.shuffle else None)

        return samplers.Stream(start)

    def evaluation_shards(self, subset: Subset, rows: np.ndarray, epoch: int) -> list[Shard]:
        pieces = cut(rows, self.config.evaluation.shard_size)
        return [Shard(subset, epoch, 0, at, len(pieces), piece) for at, piece in enumerate(pieces)]

    def build_model(self) -> nn.Module:
        """Return the model with its initial weights: the same in every process."""
        factory, part = self.trial.factory, self.config.model
        extra_seed = self.seed(Purpose.INITIAL_WEIGHTS)
        if isinstance(factory, nn.Module):
            model = copy.deepcopy(factory)
        else:
            model = factory(**part.args, **({"info": self.info} if takes(factory, "info") else {}))
        torch.set_num_threads(1)  # the factory may have asked for more
        if not isinstance(model, nn.Module):
            raise InputError(f"{part.name} must give an nn.Module, but gave a {type(model).__name__}.", "model")
        if any(map(nn.parameter.is_lazy, itertools.chain(model.parameters(), model.buffers()))):
            self._materialise(model, extra_seed)
        edit_model(model, self.config, functools.partial(self.seed, Purpose.INITIALISER))
        return model

    @property
    def info(self) -> ModelInfo:
        data = self.trial.source.description
        targets = data.targets
        return ModelInfo(
            data.input_shapes,
            data.channels,
            targets.shape,
            targets.task,
            targets.classes,
            targets.outputs,
            self.id.label,
        )

    def _materialise(self, model: nn.Module, seed: int) -> None:
        """Run two rows through lazy layers, which then know their sizes."""
        source = self.trial.source
        inputs, _ = source.assemble(source.fetch(self.rows.train[:2], False, seed), self.scalings, torch.float32)
        self.seed(Purpose.INITIAL_WEIGHTS, 1)
        with torch.no_grad():
            call(model.eval(), inputs)
        if lazy := [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]:
            raise InputError(f"A forward pass left {listing(lazy)} without a size. Give these layers one.", "model")


def call(model: nn.Module, inputs: Any, **more: Any) -> Any:
    if isinstance(inputs, tuple):
        return model(*inputs, **more)
    return model(**inputs, **more) if isinstance(inputs, Mapping) else model(inputs, **more)
