"""What the user's function is given. Nothing in it leads to the held-out or test rows."""

import functools
from collections.abc import Callable, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Subset

from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.dataset_source import DatasetSource
from parallel_trainer.data.given import rows_of
from parallel_trainer.data.source import Source
from parallel_trainer.data.splitter import Splitter
from parallel_trainer.fitting.epochs import Epochs
from parallel_trainer.fitting.objects import Handle
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import map_leaves
from parallel_trainer.support.seeds import Purpose, entropy
from parallel_trainer.training.fold.fold import Fold


class Rows(Handle):
    """Some of a fold's training rows. Each attribute is a copy of its own, which is made when it is first read."""

    def __init__(
        self, source: Source, rows: np.ndarray, splitter: Callable[[], Splitter], seed: int, *, training: bool = True
    ) -> None:
        self._source, self._rows, self._splitter, self._seed, self._training = source, rows, splitter, seed, training
        self.rows = rows.copy()
        """Their numbers in the data."""

    def __len__(self) -> int:
        return len(self._rows)

    @functools.cached_property
    def inputs(self) -> Any:
        """In the type that was given. Of a `Dataset`, its items."""
        if isinstance(self._source, DatasetSource):
            return Subset(self._source.dataset(training=self._training), self._rows.tolist())
        return inputs_of(self._source, self._rows)

    @functools.cached_property
    def targets(self) -> Any:
        if isinstance(self._source, ArraySource) and self._source.given:
            return rows_of(self._source.given.targets, self._rows)
        return rows_of(self._source.description.targets.values, self._rows)

    @functools.cached_property
    def weights(self) -> np.ndarray | None:
        return rows_of(self._source.description.weights, self._rows)

    @functools.cached_property
    def groups(self) -> np.ndarray | None:
        return rows_of(self._source.description.groups, self._rows)

    def _handed_out(self) -> list[Any]:
        """Inputs that lie on disk are not read for this."""
        is_on_disk = any(isinstance(own.values, np.memmap) for own in getattr(self._source, "inputs", ()))
        inputs = vars(self).get("inputs") if is_on_disk else self.inputs
        return [self.rows, inputs, self.targets, self.weights, self.groups]

    def split(self, share: float, *, seed: int = 0) -> tuple["Rows", "Rows"]:
        """Return the rest, and that `share`: whole groups, the latest rows in time, or as much of each class."""
        if not 0 < share < 1:
            raise InputError(f"split was given {share!r}. Give the share to set aside, such as 0.15.", "fit")
        splitter, state = self._splitter(), entropy(self._seed, Purpose.SPLIT, len(self), seed) % 2**32
        rest, aside = splitter.with_two_classes(*splitter.carve(self._rows, share, state, "the share"), state)
        if not len(rest):
            raise InputError(f"split({share}) leaves none of {len(self)} rows to train on. Lower the share.", "fit")
        return (
            Rows(self._source, rest, self._splitter, self._seed, training=self._training),
            Rows(self._source, aside, self._splitter, self._seed, training=False),
        )


class FoldHandle(Handle):
    def __init__(
        self, fold: Fold, splitter: Callable[[], Splitter], epochs: Epochs, device: torch.device, folder: Path
    ) -> None:
        self.number, self.device, self.dir, self.seed = fold.id.label, device, folder, seed_of(fold)
        self.classes = fold.trial.source.description.targets.classes
        """The labels, in the order of the columns of probabilities."""
        self._train = Rows(fold.trial.source, fold.rows.train, functools.cache(splitter), self.seed)
        self._epochs = epochs

    @functools.cached_property
    def train(self) -> Rows:
        return self._train

    def epochs(self, count: int, *objects: object) -> Iterator[int]:
        """Yield 0 to `count - 1`, each epoch with a seed of its own, and after a stop from where it was.

        It saves `objects`, and whatever else the loop's variables lead to.
        """
        if not isinstance(count, Integral) or count < 0:
            raise InputError(f"fold.epochs was given {count!r}. Give the number of epochs first.", "fit")
        return self._epochs.loop(int(count), objects)

    def log(self, **values: Any) -> None:
        """Note numbers for this epoch. Within `epochs` they are averaged; without it, each call is an epoch."""
        self._epochs.log(values)

    def _handed_out(self) -> list[Any]:
        return [self._train]


def seed_of(fold: Fold, *indices: int) -> int:
    """It fits the seeds of every library."""
    return entropy(fold.config.seed, Purpose.FIT, *fold.id.address, *indices) % 2**31


def inputs_of(source: Source, rows: np.ndarray) -> Any:
    """Return rows that are to be predicted."""
    if isinstance(source, DatasetSource):
        return _WithoutTargets(source.dataset(training=False), rows.tolist(), has_targets=source.has_targets)
    assert isinstance(source, ArraySource) and source.given
    return rows_of(source.given.inputs, rows)


class _WithoutTargets(Dataset[Any]):
    """Items keep their form, with zeros in place of the target."""

    def __init__(self, dataset: Any, rows: list[int], *, has_targets: bool) -> None:
        self._dataset, self._rows, self._has_targets = dataset, rows, has_targets

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        item = self._dataset[self._rows[index]]
        if not (self._has_targets and type(item) in (tuple, list) and len(item) > 1):
            return item
        return type(item)([*item[:-1], map_leaves(lambda target: target * 0, item[-1])])
