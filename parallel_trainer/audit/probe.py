"""Notes a digest of each thing that a shard makes: its data, each module's inputs and output, and the gradients.

Workers inherit the probe, and each writes to a file of its own at once, since it may be killed at any time.
"""

import json
import os
import random
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.audit.trace import Address, address, digest
from parallel_trainer.support import private_api
from parallel_trainer.support.nested import leaves
from parallel_trainer.training.types import hooks
from parallel_trainer.training.types.shards import Shard

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_EVERY_MODULES = frozenset(vars(nn.Module()))


class Observation(NamedTuple):
    kind: str  # "data", "input", "output", "backward" or "parameter"
    name: str  # the config key, or the module or parameter that is to blame if this is the first to differ
    digest: int
    detail: Any  # the rows, or the module's class


class Probe:
    """Watches the shards at these addresses, in this process and all that are forked from it, for good."""

    def __init__(self, folder: Path, addresses: Collection[Address]) -> None:
        self._folder, self._addresses = folder, addresses
        self._files: dict[int, int] = {}
        self._names: dict[nn.Module, str] = {}
        self._stack: list[tuple[nn.Module, dict[str, int]]] = []
        self._computing = False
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
            self._computing = key == "data"

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if self._computing and module in self._names:
            if self._stack:  # what its caller did to them is the caller's doing
                self._see_module("input", self._stack[-1][0], inputs)
            self._stack.append((module, _plain_state(module)))

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if not self._stack or self._stack[-1][0] is not module:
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
        if (pid := os.getpid()) not in self._files:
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
        """Return the observations of the next time that a shard was computed."""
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
