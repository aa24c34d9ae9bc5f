"""The built-in tower model, which maps a set of embeddings to several others."""

from torch import Tensor, nn

from parallel_trainer.models.info import ModelInfo
from parallel_trainer.models.layers import activation_layer, checked_sizes, dropout_layers, only_input
from parallel_trainer.support.errors import InputError


class Towers(nn.Module):
    """(rows, inputs, size) to (rows, slots, size): a tower for each input, summed and projected."""

    def __init__(
        self, inputs: int, size: int, slots: int, hidden: int, dropout: float, activation: str, gated: bool
    ) -> None:
        super().__init__()
        self.arguments = inputs, size, slots, hidden, dropout, activation, gated
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(size, hidden), nn.Dropout(dropout), getattr(nn, activation)())
            for _ in range(inputs)
        )
        self.gates = nn.ModuleList(nn.Sequential(nn.Linear(size, hidden), nn.Sigmoid()) for _ in range(inputs * gated))
        self.projection = nn.Sequential(nn.Linear(hidden, slots * size), nn.Unflatten(1, (slots, size)))

    def forward(self, embeddings: Tensor) -> Tensor:
        each = embeddings.unbind(1)
        features = [tower(one) for tower, one in zip(self.towers, each, strict=True)]
        for at, gate in enumerate(self.gates):
            features[at] = features[at] * gate(each[at])
        return self.projection(sum(features))


def towers(
    info: ModelInfo,
    hidden: int = 128,
    slots: int = 1,
    dropout: float = 0.0,
    activation: str = "tanh",
    gated: bool = False,
) -> nn.Module:
    shape = only_input(info, "towers")
    if len(shape) != 2:
        raise InputError(f"towers needs rows of the shape (inputs, size), but they have {shape}.", "model")
    dropout_layers(dropout)
    sizes = checked_sizes([slots], "slots") + checked_sizes([hidden], "hidden")
    return Towers(shape[0], shape[1], sizes[0], sizes[1], dropout, type(activation_layer(activation)).__name__, gated)
