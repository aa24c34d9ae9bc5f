"""The rows of a rehearsal: the start of a fold's first batch, whole and in shards."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, fields, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from parallel_trainer.checks.findings import Findings
from parallel_trainer.data.dataset_source import DatasetSource
from parallel_trainer.data.source import Source
from parallel_trainer.parts.object_digest import object_digest
from parallel_trainer.runtime.arrays import cuts
from parallel_trainer.support.nested import leaves
from parallel_trainer.support.seeds import Purpose, seed_globals
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.passes.reader import Reader
from parallel_trainer.training.types.shards import Shard, Subset

_FITTED_ROWS = 256
_REPEATED_ROWS = 16
_MEASURED_ROWS = 256
_UNREPEATABLE = (
    "with the same seed, so the result would depend on the workers. If it changes its data in place, as x *= 2 does, "
    "clone it first. If it makes a generator as it runs, make that in __init__, or draw from the global generators."
)


@dataclass(frozen=True)
class SampleBatch:
    whole: Shard
    shards: list[Shard]

    def in_phase(self, phase: int) -> "SampleBatch":
        return SampleBatch(self.whole._replace(phase=phase), [shard._replace(phase=phase) for shard in self.shards])

    def for_evaluation(self) -> "SampleBatch":
        """Return the same rows to be scored, whole and in two halves."""
        return SampleBatch(Shard(Subset.HELD_OUT, 1, 0, 0, 1, self.whole.rows), []).halved()

    def halved(self) -> "SampleBatch":
        """The halves differ in size where they can, so that no other axis is taken for the rows'."""
        rows = len(self.whole.rows)
        middle = rows // 2 + (rows > 4)
        return SampleBatch(self.whole, _shards(self.whole, [0, middle, rows] if rows > 3 else [0, rows]))


class _OneSeedPerBatch(Fold):
    """A draw that is made once for each call, such as the choice of a branch, falls alike in all shards."""

    def address(self, purpose: Purpose, *indices: int) -> tuple[Any, ...]:
        return super().address(purpose, *(indices[:2] if purpose in (Purpose.TRAINING, Purpose.PASS) else indices))


def with_seeds_by_shard(fold: Fold) -> Fold:
    return Fold(**{own.name: getattr(fold, own.name) for own in fields(fold)})


def rehearsal_fold(fold: Fold) -> Fold:
    """Return the fold with items that are read once, and without autocast or threads, which would round otherwise."""
    train, source = fold.config.train, fold.trial.source
    precision = "float32" if train.precision == "bfloat16" else train.precision
    train = train.model_copy(update={"precision": precision, "math_threads": 1})
    source = cast(Source, _FixedItems(source)) if isinstance(source, DatasetSource) else source
    trial = replace(fold.trial, config=fold.config.model_copy(update={"train": train}), source=source, test_source=None)
    return _OneSeedPerBatch(
        trial, fold.id, fold.rows, source.fit(_spread(fold.rows.train, _FITTED_ROWS)), mean_weight=fold.mean_weight
    )


def sample_batch(fold: Fold, limits: tuple[int, int] | None) -> SampleBatch:
    """Return the first batch, cut down to `limits`: a number of shards, and of rows in each."""
    train = fold.config.train
    unsplit = train.model_copy(update={"shard_size": train.batch_size + 1, "batches_per_round": 1, "drop_last": False})
    trial = replace(fold.trial, config=fold.config.model_copy(update={"train": unsplit}))
    whole = next(replace(fold, trial=trial).rounds(1))[0][0]
    edges = cuts(len(whole.rows), train.shard_size or 0, join_single=not fold.config.is_streaming)
    if limits is not None:
        count, size = min(len(edges) - 1, limits[0]), min(len(whole.rows) // (len(edges) - 1), limits[1])
        edges = list(range(0, count * size + 1, size))
        edges[-1] -= count > 1 and size > 2  # equal shards often have equal weights, which would hide a weighted mean
        whole = _part(whole, slice(edges[-1]))
    if whole.windows is None:
        whole = whole._replace(rows=_with_largest_item(fold, _with_rarest_class(fold, whole.rows)))
    return SampleBatch(whole, _shards(whole, edges))


def repeated_rows(fold: Fold, shard: Shard, times: int) -> Shard:
    """Return a shard of two rows, so many times over. Where the shard has rows of its own, no seed has chosen them."""
    shard = shard if shard.windows else shard._replace(rows=fold.rows.train[:2])
    return _part(shard, np.arange(2 * times) % min(2, len(shard.rows)))


def other_rows(fold: Fold, shard: Shard) -> Shard:
    """Return a shard of other rows, and another number of them."""
    if shard.windows:
        return _part(shard, np.arange(len(shard.rows) + 1) % len(shard.rows))
    return shard._replace(rows=fold.rows.train[-len(shard.rows) - 1 :])


def _shards(whole: Shard, edges: Sequence[int]) -> list[Shard]:
    parts = [_part(whole, slice(*pair)) for pair in itertools.pairwise(edges)]
    return [part._replace(position=at, shards_in_batch=len(parts)) for at, part in enumerate(parts)]


def _part(shard: Shard, rows: slice | np.ndarray) -> Shard:
    return shard._replace(rows=shard.rows[rows], windows=shard.windows and shard.windows.cut(rows))


def _with_rarest_class(fold: Fold, rows: np.ndarray) -> np.ndarray:
    """A mean that is weighted by class shows only where the shards' classes differ."""
    strata = fold.trial.source.description.targets.strata
    if strata is None:
        return rows
    classes, first, counts = np.unique(strata[fold.rows.train], return_index=True, return_counts=True)
    rarest = counts.argmin()
    return rows if classes[rarest] in strata[rows] else np.array([fold.rows.train[first[rarest]], *rows[1:]])


def _with_largest_item(fold: Fold, rows: np.ndarray) -> np.ndarray:
    """A collate function may pad each shard to its own longest item, which shows only where those differ."""
    source = fold.trial.source
    if not (isinstance(source, _FixedItems) and fold.config.data.collate) or len(rows) < 2:
        return rows
    largest = source.largest(tuple(_spread(fold.rows.train, _MEASURED_ROWS).tolist()))
    return rows if largest in rows else np.array([*rows[:-1], largest])


def _spread(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[:: max(1, len(rows) // count)]


class _FixedItems:
    """Gives a row of a Dataset the same item in every shard, whatever augmentation the Dataset draws."""

    def __init__(self, source: DatasetSource) -> None:
        self._source = source
        self._items: dict[tuple[int, bool], Any] = {}
        self.largest = functools.cache(lambda rows: max(rows, key=self._size))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def _size(self, row: int) -> int:
        item = self._source.fetch(np.array([row]), True, seed_globals(0, Purpose.REHEARSAL, row))[0]
        sizes = (len(own) if isinstance(own, str) else math.prod(getattr(own, "shape", ())) for _, own in leaves(item))
        return sum(sizes)

    def fetch(self, rows: np.ndarray, training: bool, seed: int) -> list[Any]:
        for row in rows.tolist():
            if (row, training) not in self._items:
                self._items[row, training] = _read_item(self._source, row, training)
        seed_globals(seed, Purpose.REHEARSAL)
        with _OwnValuesOnly():
            return [copy.deepcopy(self._items[row, training]) for row in rows.tolist()]


def check_items_repeat(fold: Fold, findings: Findings) -> None:
    """Refuse data that differs when it is read twice at one address."""
    source, data = fold.trial.source, fold.config.data
    if isinstance(source, DatasetSource):
        for row, training in itertools.product(_spread(fold.rows.train, _REPEATED_ROWS).tolist(), (True, False)):
            if _digests(_read_item(source, row, training)) != _digests(_read_item(source, row, training)):
                findings.refuse(f"The Dataset gave two different items for row {row} {_UNREPEATABLE}", "data.dataset")
                return
    keys = [f"data.{name}" for name in ("collate", "transform") if getattr(data, name)]
    if keys and not _shards_repeat(fold):
        findings.refuse(f"{' or '.join(keys)} gave two different results for the same rows {_UNREPEATABLE}", keys[-1])


def _shards_repeat(fold: Fold) -> bool:
    fold = replace(fold, scalings=fold.trial.source.fit(_spread(fold.rows.train, _FITTED_ROWS)))
    # Code that fails is reported by the passes that follow.
    with suppress(Exception), closing(Reader(fold, torch.device("cpu"))) as reader:
        for shard in sample_batch(fold, (_REPEATED_ROWS // 2, 2)).shards:
            reads = [_digests(reader.read(shard, seed_globals(0, Purpose.REHEARSAL, shard.position))) for _ in range(2)]
            if reads[0] != reads[1]:
                return False
    return True


def _digests(value: Any) -> list[str]:
    return [object_digest(leaf) for _, leaf in leaves(value) if isinstance(leaf, Tensor | np.ndarray)]


def _read_item(source: Source, row: int, training: bool) -> Any:
    item = source.fetch(np.array([row]), training, seed_globals(0, Purpose.REHEARSAL, row))[0]
    with _OwnValuesOnly():
        return copy.deepcopy(item)


class _OwnValuesOnly(TorchFunctionMode):
    """A deep copy of a view copies all that it is a view of, which for an item is often the whole data."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return args[0].clone() if function is Tensor.__deepcopy__ else function(*args, **kwargs or {})
