"""Lets `verify` look inside shards, in whichever process computes them. In ordinary training nobody watches."""

from typing import Any, Protocol

from torch import nn

from parallel_trainer.training.work import Shard


class Watcher(Protocol):
    def model(self, model: nn.Module) -> None:
        """This process will compute with `model`."""

    def data(self, shard: Shard, key: str, value: Any) -> None:
        """The part at a config key gave `value`. Reading begins with the key "rows", and ends with "data"."""


watcher: Watcher | None = None
