"""The rows of a stack's next batches. Members that would read the same are read once."""

import gc
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.gradients.trace.program import NotTraceable, View
from parallel_trainer.training.gradients.trace.shard_trace import described
from parallel_trainer.training.loop.train import Member
from parallel_trainer.training.passes.forward import Given
from parallel_trainer.training.stacks.batching import lying_as
from parallel_trainer.training.stacks.variants import Shape, Variants
from parallel_trainer.training.types.shards import Subset

_HELD_VALUES = 2**23  # of all the folds' preprocessed data. More is preprocessed anew for each chunk

ShardInputs = Callable[[int], list[Tensor]]
"""For a batch of a chunk, gives a shard's tensors. Each holds the members' own, one after another."""


def runs_users_code(fold: Fold) -> bool:
    return bool(fold.config.data.transform or fold.config.data.collate)


def may_read_model(fold: Fold) -> bool:
    """Whether a transform could reach the model. A stack reads ahead of its steps, and holds many models at once."""
    if not runs_users_code(fold):
        return False
    model = fold.build_model()
    parts = list(map(weakref.ref, (*model.modules(), *model.parameters())))
    del model
    if any(part() is not None for part in parts):
        gc.collect()
    return any(part() is not None for part in parts)


def data_form(fold: Fold) -> Hashable:
    if runs_users_code(fold):  # each shard's is looked at
        return None
    return tuple((tensor.shape, tensor.dtype) for tensor in _preprocessed(fold, np.arange(1)))


class Feed:
    def __init__(self, members: Sequence[Member], variants: Variants) -> None:
        self._variants = variants
        self._data_keys = {member: _data_key(member.fold) for member in members}
        folds, data = (
            {key: member.fold for member, key in self._data_keys.items()},
            members[0].fold.trial.source.description,
        )
        self._first_rows = {key: at * data.rows for at, key in enumerate(folds)}
        values = len(folds) * data.rows * sum(map(math.prod, data.input_shapes))
        is_held = values <= _HELD_VALUES and not runs_users_code(members[0].fold)
        self._held = (
            _joined([_preprocessed(fold, np.arange(data.rows)) for fold in folds.values()]) if is_held else None
        )
        self._orders: dict[Hashable, tuple[int, np.ndarray]] = {}  # each with its epoch

    def inputs(
        self, members: Sequence[Member], batches: int, cuts: list[int], shapes: list[Shape]
    ) -> list[ShardInputs]:
        """Return them for each shard of the members' next batches."""
        keys = [(self._order_key(member), member.epochs_run, member.state.progress.batch) for member in members]
        readers = dict(zip(keys, members, strict=True))
        places = torch.tensor(list(map(list(readers).index, keys)))
        if runs_users_code(members[0].fold):
            return self._read_by_shard(list(readers.values()), places, batches, shapes)
        rows = np.stack([self._rows(member, batches * cuts[-1]) for member in readers.values()])
        if (tables := self._held) is None:
            tables = _joined([_preprocessed(m.fold, own) for m, own in zip(readers.values(), rows, strict=True)])
            rows = np.arange(rows.size).reshape(rows.shape)
        else:
            rows += np.array([[self._first_rows[self._data_keys[member]]] for member in readers.values()])
        by_batch = torch.from_numpy(rows)[places].view(len(members), batches, -1).transpose(0, 1)
        pairs = zip(itertools.pairwise(cuts), shapes, strict=True)
        return [_gathering(tables, by_batch[..., a:b], shape.traced.trace.inputs) for (a, b), shape in pairs]

    def _order_key(self, member: Member) -> Hashable:
        return self._data_keys[member], member.fold.config.seed, member.fold.config.train.shuffle

    def _rows(self, member: Member, count: int) -> np.ndarray:
        key, batches = self._order_key(member), member.fold.batches
        if key not in self._orders or self._orders[key][0] != member.epochs_run:
            self._orders[key] = member.epochs_run, batches.shuffled(member.epochs_run)
        return self._orders[key][1][batches.cuts[member.state.progress.batch] :][:count]

    def _read_by_shard(
        self, readers: list[Member], places: Tensor, batches: int, shapes: list[Shape]
    ) -> list[ShardInputs]:
        read: list[list[list[Tensor]]] = [[] for _ in shapes]
        for member in readers:
            progress, runner = member.state.progress, self._variants.runner_of(member)
            rounds = member.fold.rounds(progress.epoch + 1, progress.batch, member.epochs_run)
            for shard in (shard for (batch,) in itertools.islice(rounds, batches) for shard in batch):
                signature, tensors = described(runner.given(shard))
                if signature != shapes[shard.position].signature:
                    raise NotTraceable("its inputs change their shape between shards")
                if not self._variants.states[member].is_unchanged():
                    raise NotTraceable("its attributes or variables change between shards")
                read[shard.position].append([View.of(0, one).flat.onto(one.detach()).clone()[None] for one in tensors])
        index = (places * batches + torch.arange(batches)[:, None])[..., None]
        return [_gathering(_joined(own), index, []) for own in read]


def _gathering(tables: list[Tensor], rows: Tensor, views: list[View]) -> ShardInputs:
    """`rows` is (batch, member, row). `views` say how a member's tensors lie, if not as the tables' rows do."""
    count, by_batch = rows.shape[1], rows.flatten(1).contiguous().unbind()

    def gathered(batch: int) -> list[Tensor]:
        return [table.index_select(0, by_batch[batch]) for table in tables]

    if all(view.empty().is_contiguous() for view in views):
        return gathered
    wide = [replace(view, shape=(count, *view.shape), strides=(view.extent, *view.strides)) for view in views]
    return lambda batch: list(map(lying_as, wide, gathered(batch)))


def _joined(each: list[list[Tensor]]) -> list[Tensor]:
    return [(torch.cat(own) if len(own) > 1 else own[0]).contiguous() for own in zip(*each, strict=True)]


def _data_key(fold: Fold) -> Hashable:
    source: Any = fold.trial.source
    return (
        id(getattr(source, "original", source)),
        fold.id,
        fold.rows.train.tobytes(),
        repr(fold.config.data.preprocess),
    )


def _preprocessed(fold: Fold, rows: np.ndarray) -> list[Tensor]:
    source, dtype, weights = fold.trial.source, fold.trial.dtype, fold.row_weights(Subset.TRAINING, rows)
    pair = source.assemble(source.fetch(rows, True, 0), fold.scalings, dtype)
    return described(Given(*pair, None if weights is None else torch.tensor(weights, dtype=dtype), 0))[1]
