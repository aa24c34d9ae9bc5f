"""An engine that notes a digest of all that goes into another and comes out, so that two runs can be compared."""

import dataclasses
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import xxhash

from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.training.types.reduction import GradientSum
from parallel_trainer.training.types.shards import Round, Scored, Shard, Subset

Address = tuple[int, int, int, int]
"""A shard's subset, the epochs run, its batch and its place."""


class Call(NamedTuple):
    """One round, or one shard of an evaluation."""

    round: int
    epoch: int
    shards: list[Address]
    weights: dict[str, int]  # by tensor under a probe, and otherwise all in one
    results: dict[str, int]  # by the stage that gave them


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)
    rounds: int = 0
    steps: int = 0
    reached: tuple[int, int] = (0, 0)  # the last batch's address
    fingerprint: str | None = None
    ending: dict[str, Any] = field(default_factory=dict)  # what was left at the end, by the stage that shapes it


class LoggingEngine:
    """After `kill_after` steps it kills a worker. A line search's further calls belong to the same round."""

    def __init__(self, engine: LocalEngine, trace: Trace, kill_after: int | None, detailed: bool) -> None:
        self.clock = engine.clock
        self._engine, self.flat_model, self._trace = engine, engine.flat_model, trace
        self._kill_after = kill_after
        self._detailed = detailed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._engine.__exit__(*exception)

    @property
    def why_not_traced(self) -> str | None:
        return self._engine.why_not_traced

    def gradients(self, round_: Round, upcoming: Round) -> list[GradientSum]:
        trace, last, layout = self._trace, round_[-1][0], self.flat_model.layout
        if (last.epochs_run, last.batch) > trace.reached:
            if self._kill_after is not None and trace.steps >= self._kill_after and self._engine.worker_pids():
                os.kill(self._engine.worker_pids()[0], signal.SIGKILL)
                self._kill_after = None
            trace.reached, trace.rounds = (last.epochs_run, last.batch), trace.rounds + 1
            trace.steps += len(round_)
        weights, batches = self._weights(), self._engine.gradients(round_, upcoming)
        results = {
            "loss": [batch.totals for batch in batches],
            "gradient": [
                {group: (mask, layout.parts(vector.flat, mask)) for group, (vector, mask) in batch.gradients.items()}
                for batch in batches
            ],
            "buffers": [(batch.moments, batch.buffers) for batch in batches],
            "metrics": [batch.extras for batch in batches],
        }
        self._note([shard for batch in round_ for shard in batch], weights, results)
        return batches

    def evaluate(self, shards: Sequence[Shard]) -> list[Scored]:
        weights, scored = self._weights(), self._engine.evaluate(shards)
        for shard, piece in zip(shards, scored, strict=True):  # how an evaluation is cut into calls may vary
            self._note([shard], weights, {"module": piece.outputs, "loss": piece.totals, "metrics": piece})
        return scored

    def _weights(self) -> dict[str, int]:
        own = self.flat_model
        if self._detailed:
            return {name: digest(tensor) for name, tensor in (own.tensors() | own.frozen.tensors()).items()}
        return {"": digest([own.weights, own.frozen.digest, own.buffers.memory])}

    def _note(self, shards: Sequence[Shard], weights: dict[str, int], results: Mapping[str, Any]) -> None:
        digests = {stage: digest(value) for stage, value in results.items()}
        self._trace.calls.append(
            Call(self._trace.rounds, shards[0].epoch, list(map(address, shards)), weights, digests)
        )


def address(shard: Shard) -> Address:
    epochs = shard.epochs_run if shard.subset == Subset.TRAINING else shard.epoch
    return int(shard.subset), int(epochs), int(shard.batch), int(shard.position)


def digest(value: Any) -> int:
    """Hash the tensors, arrays and plain data within a value. Other objects count by their type alone."""
    hashed, pending = xxhash.xxh3_64(), [value]
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            dense = item.detach().to_padded_tensor(0) if item.is_nested else item.detach().to_dense()
            hashed.update(str(dense.shape).encode())
            flat = dense.cpu().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
            hashed.update(flat.view(torch.uint8).numpy().data if flat.numel() else b"")
        elif isinstance(item, np.ndarray) and not item.dtype.hasobject:
            hashed.update(item.tobytes())
        elif isinstance(item, Mapping):
            pending += sorted(item.items(), key=lambda pair: str(pair[0]))
        elif isinstance(item, tuple | list):
            pending += [len(item), *item]
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            pending += [getattr(item, entry.name) for entry in dataclasses.fields(item)]
        else:
            is_plain = item is None or isinstance(item, int | float | complex | str | bytes | np.generic)
            hashed.update((repr(item) if is_plain else type(item).__name__).encode())
    return hashed.intdigest()
