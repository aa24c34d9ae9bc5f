"""Lets `verify` look inside shards, in whichever process computes them. Ordinary training has no hooks."""

from typing import Any, Protocol

from torch import nn

from parallel_trainer.training.types.shards import Shard


class ShardHooks(Protocol):
    def model(self, model: nn.Module) -> None:
        """This process will compute with `model`."""

    def data(self, shard: Shard, key: str, value: Any) -> None:
        """The part at a config key gave `value`. Reading begins with the key "rows", and ends with "data"."""

    def resume(self, shard: Shard) -> None:
        """What follows is this shard's again, which has waited for others."""


active: ShardHooks | None = None
