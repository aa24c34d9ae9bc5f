"""One fold of one trial: its rows, its preprocessing, its initial model and its rounds."""

import copy
import fnmatch
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from parallel_trainer.config.schema import Config
from parallel_trainer.data.batches import batch_cuts, cut
from parallel_trainer.data.folds import FoldId, FoldRows
from parallel_trainer.data.source import Scalings
from parallel_trainer.errors import InputError, listing
from parallel_trainer.models.info import ModelInfo
from parallel_trainer.parts.library import takes
from parallel_trainer.seeds import Purpose, generator_for, seed_globals
from parallel_trainer.training.trial import Trial
from parallel_trainer.training.work import Round, Shard, Subset


@dataclass(frozen=True)
class Fold:
    trial: Trial
    id: FoldId
    rows: FoldRows
    scalings: Scalings

    @property
    def config(self) -> Config:
        return self.trial.config

    def seed(self, purpose: Purpose, *place: int) -> int:
        """Seed the global generators from an address within this fold. The trial is never part of it."""
        return seed_globals(self.trial.config.seed, purpose, *self.id, *place)

    @functools.cached_property
    def batch_cuts(self) -> list[int]:
        return batch_cuts(len(self.rows.train), self.config.train)

    @property
    def batches_per_epoch(self) -> int:
        return len(self.batch_cuts) - 1

    def rounds(self, epoch: int, first_batch: int = 0) -> Iterator[Round]:
        """Yield an epoch's rounds, from `first_batch` on."""
        train, rows = self.config.train, self.rows.train
        if train.shuffle:
            rows = generator_for(self.config.seed, Purpose.SHUFFLE, *self.id, epoch).permutation(rows)
        for first in range(first_batch, self.batches_per_epoch, train.batches_per_round):
            round_ = []
            for batch in range(first, min(first + train.batches_per_round, self.batches_per_epoch)):
                pieces = cut(rows[self.batch_cuts[batch] : self.batch_cuts[batch + 1]], train.shard_size or 0)
                round_.append(
                    [Shard(0, epoch, batch, at, len(pieces), piece, epoch) for at, piece in enumerate(pieces)]
                )
            yield round_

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
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name in matching(part.frozen, parameters, "model.frozen"):
            parameters[name].requires_grad_(False)
        if not any(parameter.requires_grad for parameter in parameters.values()):
            raise InputError("The model has no parameter to train. Check model.frozen and the model.", "model")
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


def call(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, tuple):
        return model(*inputs)
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


def matching(patterns: Iterable[str], names: Iterable[str], key: str) -> set[str]:
    """Return the names that a pattern matches, itself or as the layer that holds them."""
    names, matched = list(names), set()
    for pattern in patterns:
        found = [n for n in names if fnmatch.fnmatchcase(n, pattern) or fnmatch.fnmatchcase(n, f"{pattern}.*")]
        if not found:
            raise InputError(f'"{pattern}" in {key} matches nothing. The names are: {listing(names, limit=20)}.', key)
        matched.update(found)
    return matched
