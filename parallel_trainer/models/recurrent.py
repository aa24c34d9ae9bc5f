"""The built-in LSTM and GRU."""

import torch
from torch import Tensor, nn

from parallel_trainer.models.info import ModelInfo
from parallel_trainer.models.layers import checked_sizes, dropout_layers
from parallel_trainer.support.errors import InputError


class Recurrent(nn.Module):
    """Gives one output for each sequence, from its last step before the padding."""

    def __init__(self, cell: str, features: int, hidden: int, layers: int, dropout: float, outputs: int) -> None:
        super().__init__()
        self.arguments = cell, features, hidden, layers, dropout, outputs
        self.cell = getattr(nn, cell)(features, hidden, layers, batch_first=True, dropout=dropout * (layers > 1))
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(hidden, outputs))

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        # Padding comes last, so it cannot reach an earlier step, and this is faster than packing.
        last = x.new_full([x.shape[0]], x.shape[1], dtype=torch.long) if lengths is None else lengths.long().reshape(-1)
        last = last.clamp(1, x.shape[1])
        can_read = x.is_cpu and not torch.compiler.is_exporting()  # that would wait for a GPU, and a graph cannot
        longest = int(last.max()) if can_read else x.shape[1]
        steps = self.cell(x.reshape(*x.shape[:2], -1)[:, :longest])[0]
        return self.head(steps[torch.arange(x.shape[0], device=x.device), last - 1])


class Stepwise(Recurrent):
    """Gives an output for each step, and carries its state."""

    def forward(self, x: Tensor, state: tuple[Tensor, ...] | None = None) -> tuple[Tensor, tuple[Tensor, ...]]:  # type: ignore[override]
        before = state and [part.transpose(0, 1).contiguous() for part in state]
        steps, after = self.cell(x.reshape(*x.shape[:2], -1), before and (before if len(before) > 1 else before[0]))
        return self.head(steps), tuple(part.transpose(0, 1) for part in (after if type(after) is tuple else [after]))


def lstm(info: ModelInfo, hidden: int = 64, layers: int = 1, dropout: float = 0.0) -> nn.Module:
    return _recurrent("LSTM", info, hidden, layers, dropout)


def gru(info: ModelInfo, hidden: int = 64, layers: int = 1, dropout: float = 0.0) -> nn.Module:
    return _recurrent("GRU", info, hidden, layers, dropout)


def _recurrent(cell: str, info: ModelInfo, hidden: int, layers: int, dropout: float) -> nn.Module:
    shapes = info.input_shapes
    if not shapes or not shapes[0] or shapes[1:] not in ((), ((),), ((1,),)):
        raise InputError(
            f"{cell.lower()} takes rows of (steps, features) and, if they are padded, their lengths; but a row has "
            f"the shapes {list(shapes)}. Set data.inputs to [x] or [x, lengths].",
            "model",
        )
    dropout_layers(dropout)
    (hidden,), (layers,) = checked_sizes([hidden], "hidden"), checked_sizes([layers], "layers")
    features = torch.Size(shapes[0][1:]).numel()
    return (Stepwise if info.per_step_outputs else Recurrent)(cell, features, hidden, layers, dropout, info.outputs)
