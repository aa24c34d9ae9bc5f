"""The graphs that a worker keeps from a shard's first pass for its second. Keeping one saves time, and moves no bit."""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.training.protocol import Shard
from parallel_trainer.transfers import upload

_MOST_BYTES = 2**28  # beside the graph of the shard that is being computed


class KeptGraphs:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._ticket: int | None = None
        self._outputs: dict[tuple[int, int], list[Tensor]] = {}
        self._bytes_per_row: float | None = None

    @contextmanager
    def first_pass(self, shard: Shard) -> Iterator[None]:
        """Forget the graphs of earlier rounds. The first shard that passes tells the size of all."""
        assert shard.joined is not None
        if shard.joined.ticket != self._ticket:
            self._ticket, self._outputs = shard.joined.ticket, {}
        if self._bytes_per_row is not None:
            yield
            return
        weights, sizes = {parameter.data_ptr() for parameter in self._model.parameters()}, {}

        def count(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided and not tensor.is_nested and tensor.data_ptr() not in weights:
                sizes[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            yield
        self._bytes_per_row = sum(sizes.values()) / len(shard.rows)

    def keep(self, shard: Shard, outputs: list[Tensor]) -> None:
        """Keep a graph if there is room, or if it is the only one of its batch."""
        nbytes = (len(self._outputs) + 1) * len(shard.rows) * (self._bytes_per_row or 0)
        if nbytes <= _MOST_BYTES or shard.shards_in_batch == 1 > len(self._outputs):
            self._outputs[shard.batch, shard.position] = outputs

    def take(self, shard: Shard) -> list[Tensor] | None:
        assert shard.joined is not None
        return self._outputs.pop((shard.batch, shard.position), None) if shard.joined.ticket == self._ticket else None


def pull_back(outputs: list[Tensor], gradients: Sequence[np.ndarray | None]) -> None:
    """The same as handing `backward` the gradients, which would import SymPy in every worker."""
    products = [
        (output * upload(torch.tensor(gradient, dtype=output.dtype), output.device)).sum()
        for output, gradient in zip(outputs, gradients, strict=True)
        if gradient is not None and output.requires_grad
    ]
    if products:
        functools.reduce(operator.add, products).backward()
