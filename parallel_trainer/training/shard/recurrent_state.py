"""A stream's recurrent state. It belongs to the batch slot, not the worker: a shard gets it and hands it back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.nested import leaves, map_leaves
from parallel_trainer.training.evaluation.outputs import join
from parallel_trainer.training.protocol import Round, Shard, ShardExtras


class RecurrentState:
    def __init__(self) -> None:
        self._arrays: Any = None  # with a row for each slot

    def attach_to(self, round_: Round) -> Round:
        """Return the round with each shard's slots' state, zeroed where a slot begins a new video."""
        if self._arrays is None:
            return round_
        (batch,), first, shards = round_, 0, []
        for shard in batch:
            shards.append(self._given(shard, slice(first, first := first + len(shard.rows))))
        return [shards]

    def collect(self, extras: list[ShardExtras]) -> None:
        self._arrays = join([extra.carried for extra in extras])

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(array) for name, array in leaves(self._arrays, "state")}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        tree: dict[str, Any] = {}
        for path, tensor in tensors.items():
            *parents, name = path.split("/")
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[name] = tensor.numpy()
        self._arrays = tree.get("state")

    def _given(self, shard: Shard, slots: slice) -> Shard:
        def own(array: np.ndarray) -> np.ndarray:
            rows = array[slots].copy()
            rows[~shard.windows.continues] = 0
            return rows

        return shard._replace(windows=shard.windows._replace(carried=map_leaves(own, self._arrays)))
