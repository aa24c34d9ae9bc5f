"""Notes digests of what a training computes, so that `verify` can find where two trainings part.

`LoggingEngine` notes all that goes into an engine and comes out. A `Probe` looks inside chosen shards: at their data,
each module's inputs and output, and the gradients.
"""

import dataclasses
import json
import os
import random
import signal
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.interface.audit import Stage
from parallel_trainer.support import private_api
from parallel_trainer.support.nested import leaves
from parallel_trainer.training.types import hooks
from parallel_trainer.training.types.reduction import GradientSum
from parallel_trainer.training.types.shards import Round, Scored, Shard, Subset

Address = tuple[int, int, int, int]
"""A shard's subset, the epochs run, its batch and its place."""

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_EVERY_MODULES = frozenset(vars(nn.Module()))


class Call(NamedTuple):
    """One round, or one shard of an evaluation."""

    round: int
    epoch: int
    shards: list[Address]
    weights: dict[str, int]  # by tensor under a probe, and otherwise all in one
    results: dict[Stage, int]  # by the stage that gave them


@dataclass
class DigestLog:
    calls: list[Call] = field(default_factory=list)
    rounds: int = 0
    steps: int = 0
    reached: tuple[int, int] = (0, 0)  # the last batch's address
    fingerprint: str | None = None
    ending: dict[Stage, str | int] = field(
        default_factory=dict
    )  # what was left at the end, by the stage that shapes it


class LoggingEngine:
    """After `kill_after` steps it kills a worker. A line search's further calls belong to the same round."""

    def __init__(self, engine: LocalEngine, log: DigestLog, kill_after: int | None, detailed: bool) -> None:
        self.clock = engine.clock
        self._engine, self.flat_model, self._log = engine, engine.flat_model, log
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
        log, last, layout = self._log, round_[-1][0], self.flat_model.layout
        if (last.epochs_run, last.batch) > log.reached:
            if self._kill_after is not None and log.steps >= self._kill_after and self._engine.worker_pids():
                os.kill(self._engine.worker_pids()[0], signal.SIGKILL)
                self._kill_after = None
            log.reached, log.rounds = (last.epochs_run, last.batch), log.rounds + 1
            log.steps += len(round_)
        weights, batches = self._weights(), self._engine.gradients(round_, upcoming)
        results: dict[Stage, Any] = {
            "loss": [batch.totals for batch in batches],
            "gradient": [
                {group: (mask, layout.parts(vector.flat, mask)) for group, (vector, mask) in batch.gradients.items()}
                for batch in batches
            ],
            "buffers": [(batch.moments, batch.buffers) for batch in batches],
            "module": [batch.requests for batch in batches],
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

    def _note(self, shards: Sequence[Shard], weights: dict[str, int], results: Mapping[Stage, Any]) -> None:
        digests = {stage: digest(value) for stage, value in results.items()}
        self._log.calls.append(Call(self._log.rounds, shards[0].epoch, list(map(address, shards)), weights, digests))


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


class Observation(NamedTuple):
    kind: str  # "data", "input", "output", "backward" or "parameter"
    name: str  # the config key, or the module or parameter that is to blame if this is the first to differ
    digest: int
    detail: Any  # the rows, or the module's class


class Probe:
    """Watches the shards at these addresses, in this process and all that are forked from it, for good.

    Each process writes to a file of its own at once, since it may be killed at any time.
    """

    def __init__(self, folder: Path, addresses: Collection[Address]) -> None:
        self._folder, self._addresses = folder, addresses
        self._files: dict[int, int] = {}
        self._names: dict[nn.Module, str] = {}
        self._stack: list[tuple[nn.Module, dict[str, int]]] = []
        self._computing = False
        self._stacks: dict[Address, list[tuple[nn.Module, dict[str, int]]]] = {}
        hooks.active = self
        # Hooks on the modules themselves would make torch's transformers take another path.
        nn.modules.module.register_module_forward_pre_hook(self._enter)
        nn.modules.module.register_module_forward_hook(self._leave)

    def model(self, model: nn.Module) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.register_hook(lambda gradient, name=name: self._see("parameter", name, gradient))

    def data(self, shard: Shard, key: str, value: Any) -> None:
        self._computing, self._stack = False, []
        if address(shard) in self._addresses:
            if key == "rows":
                self._write(["shard", time.monotonic_ns(), address(shard)])
            self._write(Observation("data", key, digest(value), shard.rows.tolist() if key == "rows" else None))
            self._computing, self._stacks[address(shard)] = key == "data", self._stack

    def resume(self, shard: Shard) -> None:
        self._computing = address(shard) in self._stacks
        if self._computing:
            self._stack = self._stacks[address(shard)]
            self._write(["shard", time.monotonic_ns(), address(shard)])
            self._write(Observation("data", "rows", digest(shard.rows), shard.rows.tolist()))

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if self._computing and module in self._names:
            if self._stack:  # what its caller did to them is the caller's doing
                self._see_module("input", self._stack[-1][0], inputs)
            self._stack.append((module, _plain_state(module)))

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if not (self._computing and self._stack) or self._stack[-1][0] is not module:
            return
        self._see_module("output", module, output)
        before, after = self._stack.pop()[1], _plain_state(module)
        changed = [name for name in after if after[name] != before.get(name)]
        generators = [name for name, value in vars(module).items() if isinstance(value, _GENERATORS)]
        if changed or generators:
            self._write(["attributes", self._names[module], changed, generators])

        for _, tensor in leaves(output):
            if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                tensor.register_hook(lambda gradient: self._see_module("backward", module, gradient))

    def _see_module(self, kind: str, module: nn.Module, value: Any) -> None:
        self._see(kind, self._names[module], value, type(module).__name__)

    def _see(self, kind: str, name: str, value: Any, detail: Any = None) -> None:
        if self._computing:
            self._write(Observation(kind, name, digest(value), detail))

    def _write(self, entry: Any) -> None:
        pid = os.getpid()
        if pid not in self._files:
            self._files[pid] = os.open(self._folder / f"probe-{pid}.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.write(self._files[pid], json.dumps(entry).encode() + b"\n")


class ProbeLog:
    """What the probes of one scenario wrote."""

    def __init__(self, folder: Path) -> None:
        self.changed: dict[str, list[str]] = {}  # by module, the plain attributes that a call changed
        self.generators: dict[str, list[str]] = {}  # and those that hold a generator
        shards = sorted(shard for path in folder.glob("probe-*.jsonl") for shard in self._read(path))
        self._by_address: dict[Address, list[list[Observation]]] = {}
        for _, where, observations in shards:
            self._by_address.setdefault(where, []).append(observations)

    def take(self, where: Address) -> list[Observation]:
        """Return the observations of the next time that a shard was computed, or had its turn."""
        times = self._by_address.get(where)
        return times.pop(0) if times else []

    def _read(self, path: Path) -> Iterator[tuple[int, Address, list[Observation]]]:
        observations: list[Observation] = []
        for line in path.read_text().split("\n")[:-1]:
            kind, *rest = json.loads(line)
            if kind == "shard":
                observations = []
                yield rest[0], tuple(rest[1]), observations
            elif kind == "attributes":
                self.changed[rest[0]] = rest[1] or self.changed.get(rest[0], [])
                self.generators[rest[0]] = rest[2]
            else:
                observations.append(Observation(kind, *rest))


def _plain_state(module: nn.Module) -> dict[str, int]:
    return {
        name: digest(value)
        for name, value in vars(module).items()
        if name not in _EVERY_MODULES and not private_api.is_rnn_weight_cache(name)
    }
