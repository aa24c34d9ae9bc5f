"""Predicts with an ordinary module, shard by shard, and joins the outputs in row order.

A shard's outputs depend on the weights, its rows and its address alone. So they are those that `predict` gets from
any number of workers, which call the same `model_output` on the same shards.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.runtime.augmenting import Augmentation
from parallel_trainer.runtime.calls import Field, model_output, pick, step_through, takes
from parallel_trainer.runtime.preprocessing import Scaling
from parallel_trainer.runtime.weights import is_dense
from parallel_trainer.runtime.windows import Windowing
from parallel_trainer.support.nested import as_dicts


class Predictor(NamedTuple):
    """One fold's model, in evaluation mode and on the CPU, with the settings that it was trained under."""

    model: nn.Module
    seed: Callable[[int], object]  # seeds the global generators for the shard at a position
    precision: str
    field: Field = None
    targets_as: str | None = None
    target_scaling: Scaling | None = None
    windowing: Windowing | None = None  # for a model of sequences
    target_axes: int = 0  # of one frame's target
    augmentation: Augmentation | None = None

    def outputs(self, shards: Iterable[np.ndarray], read: Callable[[np.ndarray], Any]) -> Any:
        """Return arrays in the data's units. `read` turns a shard's row numbers into the model's inputs."""
        pieces = []
        for position, rows in enumerate(shards):
            self.seed(position)
            inputs = read(rows)
            autocast = torch.autocast("cpu", torch.bfloat16, enabled=self.precision == "bfloat16")
            with _buffers_kept(self.model), torch.no_grad(), autocast:
                pieces.append(to_arrays(self._output(inputs, len(rows))))
        return self.target_scaling.undo(join(pieces)) if self.target_scaling else join(pieces)

    def _output(self, inputs: Any, rows: int) -> Any:
        if self.windowing is None:
            predict = functools.partial(model_output, self.model, field=self.field, targets_as=self.targets_as)
            return self.augmentation.mean(predict, inputs, rows) if self.augmentation else predict(inputs)
        if not self.windowing.streaming:  # a window for each row, which it ends on
            return self._by_step(self.windowing, [inputs])[-1][:, -1]
        chunks = self._by_step(self.windowing, inputs.split(1))  # one video's windows, and padding after its end
        return torch.cat(chunks, dim=1)[0, :rows]

    def _by_step(self, own: Windowing, windows: Sequence[Tensor]) -> list[Tensor]:
        """Take windows that follow one another, in the chunks of training. Each output is (rows, steps, …)."""
        state: Any = None
        outputs, carries = [], takes(self.model.forward, "state")
        for chunk in (chunk for window in windows for chunk in window.split(own.truncate or own.length, dim=1)):
            remembered = state if own.remember in ("both", "evaluation") else None
            output, state = step_through(own, self.model, chunk, remembered, carries=carries)
            output = pick(output, self.field, "model.output")
            outputs.append(output[:, None] if output.ndim == 1 + max(1, self.target_axes) else output)
        return outputs


@contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    """A quantizer's observer goes on observing in evaluation, which would reach the next shard."""
    before = {name: buffer.clone() for name, buffer in model.named_buffers() if is_dense(buffer)}
    try:
        yield
    finally:
        for name, buffer in model.named_buffers():
            if name in before and buffer.shape == before[name].shape and not torch.equal(buffer, before[name]):
                buffer.copy_(before[name])


def to_arrays(value: Any) -> Any:
    """Copy out the tensors in a value. Sequences become dicts with the keys "0", "1", …; the rest is dropped."""
    return as_dicts(_to_array, value)


def _to_array(value: Any) -> np.ndarray | None:
    if not isinstance(value, Tensor):
        return None
    value = value.detach().float() if value.dtype == torch.bfloat16 else value.detach()
    return np.atleast_1d(value.to_dense().cpu().numpy().copy())


def join(pieces: Sequence[Any]) -> Any:
    """Join shards along their first axis.

    Where their other axes differ, the result is a dict of the flattened `values` and, for each entry along the
    first axis, its `offsets` and `shapes`.
    """
    pieces = [piece for piece in pieces if piece is not None]
    if len(pieces) < 2:
        return pieces[0] if pieces else None
    if isinstance(pieces[0], dict):
        keys = dict.fromkeys(key for piece in pieces for key in piece)
        return {key: join([piece.get(key) for piece in pieces]) for key in keys}
    if all(piece.shape[1:] == pieces[0].shape[1:] for piece in pieces):
        return np.concatenate(pieces)
    return ragged(np.concatenate([piece.reshape(-1) for piece in pieces]), [piece.shape for piece in pieces])


def ragged(values: np.ndarray, piece_shapes: Sequence[tuple[int, ...]]) -> dict[str, np.ndarray]:
    shapes = np.array([shape[1:] for shape in piece_shapes for _ in range(shape[0])], dtype=np.int64)
    return {"values": values, "offsets": np.concatenate([[0], shapes.prod(axis=1).cumsum()]), "shapes": shapes}
