"""Counts a model's work, and chooses from that how its batches are cut.

It counts the calls of torch's Python functions and their tensors' shapes. So neither time nor the machine has a say,
as they would through the kernels that torch picks. What scripted code does is not seen, and so gains no shards.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from parallel_trainer.checks.rehearsal.batch import repeated_rows, sample_batch
from parallel_trainer.checks.rehearsal.data_flow import tensors_in
from parallel_trainer.checks.rehearsal.passes import PlainModel
from parallel_trainer.runtime.arrays import cuts
from parallel_trainer.support.text import counted

# What each thing costs, forward and backward, in multiply-adds of the forward pass. A core takes about ten million of
# those in a millisecond.
_VALUE = 8  # that a call gives
_JOINED_VALUE = 100  # of the outputs, which go to the coordinator for the loss and come back
_NORMED_VALUE = 12  # which joined BatchNorm reads once more
_WEIGHT = 15  # in each shard, which writes its gradient and has that added
_CALL = 150_000
_HEAVY_CALL = 5_000_000  # a convolution, which lays out its weights, or a BatchNorm layer with its two exchanges
_SHARD = 1_500_000

_MOST_OVERHEAD = 0.12  # of an uncut batch, on one worker
_USUAL_SHARDS = 8
_LEAST_ROWS = 4
_LARGE_SHARD_ROWS = 32  # past `_USUAL_SHARDS`, no shard is smaller
_MOST_SHARDS = 64

_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"}


class Counter(TorchFunctionMode):
    def __init__(self) -> None:
        self.work = self.values = self.normed = 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        given, made = _tensors((args, kwargs)), _tensors(result)
        is_view = any(one.untyped_storage() is own.untyped_storage() for one in made[:1] for own in given[:1])
        if made and (name.endswith("_") or not is_view) and name != "__get__":
            values = sum(map(Tensor.numel, made))
            self.values += values
            self.normed += values * (name == "batch_norm")
            self.work += _VALUE * values + _work_of(name, given, made[0])
        return result


def _work_of(name: str, given: list[Tensor], result: Tensor) -> int:
    if name == "batch_norm":
        return _HEAVY_CALL
    if name.startswith("conv") and len(given) > 1:
        return _HEAVY_CALL + (given[0] if "transpose" in name else result).numel() * math.prod(given[1].shape[1:])
    if name == "linear":
        return _CALL + result.numel() * given[0].shape[-1]
    if name in _PRODUCTS:
        return _CALL + result.numel() * given[-2].shape[-1]
    if name == "scaled_dot_product_attention":
        return 4 * _CALL + 2 * result.numel() * given[1].shape[-2]
    if name == "multi_head_attention_forward":
        return 14 * _CALL + result.numel() * (4 * result.shape[-1] + 4 * len(given[1]))
    if name in _RECURRENT:
        weights = sum(one.numel() for one in given if isinstance(one, torch.nn.Parameter))
        return _CALL + weights * (20 * _WEIGHT + math.prod(given[0].shape[:-1]))
    return _CALL


def _tensors(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.layout == torch.strided]


class Work(NamedTuple):
    of_shard: float  # whatever its size
    of_row: float
    values: float  # that a row's forward pass makes
    outputs: float  # of a row
    normed: float  # of those values, by BatchNorm


def count_work(plain: PlainModel) -> Work:
    """Of all phases. What does not grow with the rows, such as a weight's normalisation, is each shard's."""
    fold, work, values, outputs = plain.fold, [], [], 0
    sample = sample_batch(fold, (1, 2)).whole
    for times in (1, 2):
        counter = Counter()
        for phase in range(len(fold.config.phases) or 1):
            with counter:
                done = plain.forward(repeated_rows(fold, sample, times)._replace(phase=phase))
            outputs = sum(map(Tensor.numel, _tensors(done[-1][:2])))
        work.append(counter.work)
        values.append(counter.values)
    weights = sum(one.numel() for one in plain.module.parameters() if one.requires_grad)
    of_shard = _SHARD + _WEIGHT * weights + max(0, 2 * work[0] - work[1])
    return Work(of_shard, (work[1] - work[0]) / 2, (values[1] - values[0]) / 2, outputs / 4, counter.normed / 4)


class Cut(NamedTuple):
    rows: int
    line: str


def uncut(plain: PlainModel, reason: str) -> Cut:
    rows = plain.fold.config.train.batch_size
    return Cut(rows, f"A batch is one shard of {counted(rows, 'row')}, since {reason}")


def default_cut(plain: PlainModel) -> Cut:
    """Halve the shards for as long as that costs a single worker little."""
    train = plain.fold.config.train
    if plain.fold.trial.on_gpus:
        return uncut(plain, "a GPU is fastest so")
    work, shards = count_work(plain), 1
    joining = _JOINED_VALUE * work.outputs * train.batch_size * plain.fold.config.joins_shards
    allowed = _MOST_OVERHEAD * (work.of_shard + work.of_row * train.batch_size) - joining
    most = max(_USUAL_SHARDS // train.batches_per_round, min(_MOST_SHARDS, train.batch_size // _LARGE_SHARD_ROWS))
    while 2 * shards <= min(most, train.batch_size // _LEAST_ROWS) and (2 * shards - 1) * work.of_shard <= allowed:
        if shards == 1:  # BatchNorm's cost is not held against the second shard, which gains the most
            allowed -= _NORMED_VALUE * work.normed * train.batch_size
        shards *= 2
    if shards == 1:
        return uncut(plain, "smaller ones would cost more than they gain")
    rows = math.ceil(train.batch_size / shards)
    count = len(cuts(train.batch_size, rows)) - 1
    return Cut(rows, f"A batch is cut into {count} shards of {rows} rows, so a fold can use {count} workers")
