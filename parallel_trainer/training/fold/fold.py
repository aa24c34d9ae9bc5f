"""One fold of one trial: its rows, its preprocessing, its initial model, its rounds, and what a new epoch sets."""

import copy
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.config.schema import Config
from parallel_trainer.data.folds import FoldId, FoldRows
from parallel_trainer.data.source import Scalings
from parallel_trainer.models.built_in import Table
from parallel_trainer.runtime.calls import call, step_through, takes
from parallel_trainer.runtime.info import ModelInfo
from parallel_trainer.runtime.weights import restored
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.seeds import Purpose, seed_globals
from parallel_trainer.support.text import listing
from parallel_trainer.training.fold.batches import Batches, evaluation_shards
from parallel_trainer.training.fold.trial import Trial, adopt_loss
from parallel_trainer.training.model import masks, onednn_guard
from parallel_trainer.training.model.edits import edit_model
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.model.layer_rules import by_parameter
from parallel_trainer.training.model.lightning_trainer import attach_trainer
from parallel_trainer.training.model.size_limit import limited_size
from parallel_trainer.training.types.shards import Round, Shard, Subset

Tracing = Literal["never", "when it pays", "at once"]
"""When training shards are traced. It does not change the result."""

_SAMPLED_ROWS = 8192


@dataclass(frozen=True)
class Fold:
    trial: Trial
    id: FoldId
    rows: FoldRows
    scalings: Scalings
    scratch: Path | None = None  # where outputs that outgrow memory wait. Default: the system's temporary folder
    output_bytes: dict[int, int] = field(default_factory=dict)  # by subset, of the largest shard evaluated so far
    tracing: Tracing = "never"
    known_batches: int | None = None  # of an epoch, in a worker, which lacks the rows to count them
    mean_weight: float = 1.0  # of the training rows
    last_epoch: int | None = None  # of a final model whose length the other folds chose. Its schedule stays theirs

    @property
    def epochs(self) -> int:
        return self.last_epoch or self.config.train.epochs

    @property
    def config(self) -> Config:
        return self.trial.config

    def seed(self, purpose: Purpose, *indices: int) -> int:
        """Seed the global generators from an address within this fold."""
        return seed_globals(*self.address(purpose, *indices))

    def address(self, purpose: Purpose, *indices: int) -> tuple[Any, ...]:
        """The trial is never part of it."""
        return self.trial.config.seed, purpose, *self.id.address, *indices

    def row_weights(self, subset: int, rows: np.ndarray) -> np.ndarray | None:
        """In training their mean is 1, so that a batch can be divided by its rows, as it is without weights."""
        weights = self.trial.source_of(subset).description.weights
        return None if weights is None else weights[rows] / (self.mean_weight if subset == Subset.TRAINING else 1)

    @functools.cached_property
    def batches(self) -> Batches:
        return Batches(self.trial, self.id, self.rows.train)

    @property
    def batches_per_epoch(self) -> int:
        return self.known_batches or self.batches.per_epoch

    def rounds(self, epoch: int, first_batch: int = 0, epochs_run: int | None = None) -> Iterator[Round]:
        """Yield an epoch's rounds, from `first_batch` on. An epoch that is run again gets other batches."""
        return self.batches.rounds(epoch, first_batch, epochs_run or epoch)

    def evaluation_shards(self, subset: Subset, rows: np.ndarray, epoch: int) -> list[Shard]:
        return evaluation_shards(self.trial, subset, rows, epoch)

    def build_model(self, *, to_train: bool = False) -> nn.Module:
        """Return the model with its initial weights. Only `to_train` suits those of `table` to the training rows."""
        factory, part = self.trial.factory, self.config.model
        if part.name == "resnet" or not part.is_built_in:  # the other built-ins have no 1×1 convolution
            onednn_guard.install()
        masks.install()
        extra_seed = self.seed(Purpose.INITIAL_WEIGHTS)
        if isinstance(factory, nn.Module):
            model = copy.deepcopy(factory)
        else:
            with limited_size():
                model = factory(**part.args, **({"info": self.info} if takes(factory, "info") else {}))
        torch.set_num_threads(1)  # the factory may have asked for more
        if not isinstance(model, nn.Module):
            raise InputError(f"{part.name} must give an nn.Module, but gave a {type(model).__name__}.", "model")
        if to_train and isinstance(model, Table):
            model.start_from(self._first_input(extra_seed), self._class_counts())
        in_eval_mode = [name for name, layer in model.named_modules() if model.training and not layer.training]
        if any(map(nn.parameter.is_lazy, itertools.chain(model.parameters(), model.buffers()))):
            self._materialise(model, extra_seed)
        if self.trial.new_loss is not None:
            self.seed(Purpose.LOSS_WEIGHTS)
            adopt_loss(model, self.trial.new_loss().to(self.trial.dtype))
        edit_model(model, self.config, functools.partial(self.seed, Purpose.INITIALISER))
        if part.lightning:
            attach_trainer(model, self.config, self.trial.dtype, self.batches_per_epoch, in_eval_mode)
        return model

    def trained_model(self, weights: Mapping[str, Tensor], epoch: int) -> nn.Module:
        """Return an ordinary module with these weights, on the CPU and in evaluation mode."""
        return restored(self.build_model().cpu(), weights, self.trial.dtype, epoch, self.seed)

    @property
    def info(self) -> ModelInfo:
        data = self.trial.source.description
        targets = data.targets
        tables = [entry for entry in getattr(self.trial.source, "inputs", ()) if entry.categories is not None]
        return ModelInfo(
            data.input_shapes,
            data.channels,
            targets.shape,
            targets.task,
            targets.classes,
            targets.outputs,
            self.id.label,
            self.config.sequences is not None and not self.config.sequences.per_step,
            tuple(name for entry in tables for name in entry.names),
            {name: len(labels) + entry.as_codes for entry in tables for name, labels in entry.categories.items()},
        )

    def _class_counts(self) -> Tensor | None:
        """Return each output's number of training rows, plus one."""
        targets = self.trial.source.description.targets
        if targets.task != "classification" or targets.strata is None:
            return None
        return torch.from_numpy((targets.strata[self.rows.train, None] == np.arange(targets.outputs)).sum(axis=0) + 1)

    def _first_input(self, seed: int) -> Tensor:
        inputs = self._inputs(self.rows.train[:: 1 + len(self.rows.train) // _SAMPLED_ROWS], seed)
        return (
            inputs
            if isinstance(inputs, Tensor)
            else next(iter(inputs.values() if isinstance(inputs, dict) else inputs))
        )

    def _inputs(self, rows: np.ndarray, seed: int) -> Any:
        source = self.trial.source
        return source.assemble(source.fetch(rows, False, seed), self.scalings, torch.float32)[0]

    def _materialise(self, model: nn.Module, seed: int) -> None:
        """Run two rows through lazy layers, which then know their sizes."""
        inputs = self._inputs(self.rows.train[:2], seed)
        self.seed(Purpose.INITIAL_WEIGHTS, 1)
        with torch.no_grad():
            if sequences := self.config.sequences:
                step_through(sequences, model.eval(), inputs[:, : sequences.truncate], None, carries=False)
            else:
                call(model.eval(), inputs)
        if lazy := [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]:
            raise InputError(f"A forward pass left {listing(lazy)} without a size. Give these layers one.", "model")


def set_epoch_hooks(fold: Fold, flat_model: FlatModel, epoch: int) -> None:
    """Unfreeze the layers that are due, and call the model's `set_epoch`. Its changes to buffers are not published."""
    for parameter, first_epoch in by_parameter(fold.config, flat_model.module, "train_from_epoch").items():
        parameter.requires_grad_(epoch >= first_epoch)
        flat_model.forget_mode()  # which frozen normalisation layers follow
    if callable(set_epoch := getattr(flat_model.module, "set_epoch", None)):
        flat_model.buffers.reset()
        versions = flat_model.versions()
        fold.seed(Purpose.EPOCH, epoch)
        with torch.no_grad():
            set_epoch(epoch)
        flat_model.refuse_writes(versions, "set_epoch")
        flat_model.forget_mode()
