"""The built-in models. Each factory checks its arguments, and sizes its layers by what it is told of the data.

`source_code` writes any of them out as Python that needs nothing but PyTorch.
"""

import inspect
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from parallel_trainer.runtime.info import ModelInfo
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import suggest

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
_HEAD = "import torch\nfrom torch import Tensor, nn\n"


class ChannelsFirst(nn.Module):
    """Brings a batch into PyTorch's order of axes: rows, channels, space."""

    def __init__(self, channels: str) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, inputs: Tensor) -> Tensor:
        if self.channels == "none":
            return inputs.unsqueeze(1)
        return inputs.movedim(-1, 1) if self.channels == "last" else inputs

    def extra_repr(self) -> str:
        return repr(self.channels)


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.shortcut = shortcut

    def forward(self, inputs: Tensor) -> Tensor:
        return (self.body(inputs) + self.shortcut(inputs)).relu()


class _Axes:
    """The channels and the space of a convolutional model's input."""

    def __init__(self, info: ModelInfo, model_name: str) -> None:
        shape = _only_input(info, model_name)
        self.first_layer = ChannelsFirst(info.channels if len(shape) > 1 else "none")
        _, self.count, *self.space = self.first_layer(torch.empty(1, *shape)).shape
        if len(self.space) not in (1, 2, 3):
            raise InputError(
                f"{model_name} needs rows with 1 to 3 axes of space, but a row has the shape {shape}. "
                "Set data.channels, or use mlp or a model of your own.",
                "model",
            )

    def layer(self, kind: str) -> Any:
        """Return the class, such as `Conv2d` for "Conv", that suits the number of axes."""
        return getattr(nn, f"{kind}{len(self.space)}d")


def mlp(
    info: ModelInfo, hidden: Sequence[int] = (128, 64), dropout: float = 0.0, activation: str = "relu"
) -> nn.Module:
    """Linear, activation and dropout for each hidden size, then a linear layer. Rows are flattened."""
    shape = _only_input(info, "mlp")
    layers: list[nn.Module] = []
    if len(shape) != 1:
        layers.append(nn.Flatten() if shape else nn.Unflatten(0, (-1, 1)))
    width = math.prod(shape)
    for size in _checked_sizes(hidden, "hidden", at_least=0):
        layers += [nn.Linear(width, size), _activation_layer(activation), *_dropout_layers(dropout)]
        width = size
    return nn.Sequential(*layers, nn.Linear(width, info.outputs))


class NumberEmbedding(nn.Module):
    """Gives each standardised number, and `size` learnt piecewise-linear functions of it (Gorishniy et al. 2022).

    Outliers are clipped smoothly (Holzmüller et al. 2024), and NaN has a learnt embedding of its own.
    """

    slopes: Tensor
    offsets: Tensor
    discreteness: Tensor

    def __init__(self, columns: int, pieces: int, size: int) -> None:
        super().__init__()
        self.register_buffer("slopes", torch.zeros(columns, 1, pieces))
        self.register_buffer("offsets", torch.zeros(columns, 1, pieces))
        self.register_buffer("discreteness", torch.zeros(columns, 1, 1))
        self.rises = nn.Parameter(torch.empty(columns, pieces, size).uniform_(-0.3, 0.3) / pieces**0.5)
        self.bumps = nn.Parameter(torch.zeros(columns, pieces + 1, size))
        self.missing = nn.Parameter(torch.empty(columns, 1, size).uniform_(-0.2, 0.2))

    def place_knots(self, numbers: Tensor) -> None:
        """Give each piece an equal share of a column's distinct values, so that values which repeat are told apart."""
        pieces = self.slopes.shape[2]
        for at, column in enumerate(numbers.t()):
            values = column[column.isfinite()].unique()
            if len(values) > 1:
                places = torch.arange(pieces + 1) * (len(values) - 1) / pieces
                below = places.long().clamp(max=len(values) - 2)
                knots = values[below] + values.diff()[below] * (places - below)
                self.slopes[at] = torch.where(knots.diff() > 1e-9, 1 / knots.diff(), 0)
                self.offsets[at] = -knots[:-1] * self.slopes[at] - 0.5
                self.discreteness[at] = min(1, pieces / len(values))

    def forward(self, numbers: Tensor) -> Tensor:
        is_missing = numbers.isnan()
        numbers = numbers.masked_fill(is_missing, 0).clamp(-1e4, 1e4)
        ramps = (numbers.t().contiguous().unsqueeze(2) * self.slopes).add_(self.offsets).clamp_(-0.5, 0.5)
        # A rise moves all that lies beyond its piece. A bump moves one knot, which would overfit a continuous column.
        heights = self.rises + self.bumps.diff(dim=1) * self.discreteness
        embedded = torch.bmm(ramps, heights * 3) + is_missing.t().unsqueeze(2) * self.missing  # 3: to learn faster
        clipped = numbers * (1 + (numbers / 3).square()).rsqrt()
        return torch.cat([clipped.unsqueeze(2), embedded.transpose(0, 1)], 2)


class Table(nn.Module):
    """An MLP on embeddings of numbers and of category codes, with a learnt scale for each column."""

    first_codes: Tensor

    def __init__(
        self, numbers: int, categories: list[int], pieces: int, hidden: list[int], dropout: float, outputs: int
    ) -> None:
        super().__init__()
        self.arguments = numbers, categories, pieces, hidden, dropout, outputs
        self.numbers = NumberEmbedding(numbers, pieces, 3) if numbers else None
        self.categories = nn.Embedding(sum(categories), 8) if categories else None
        if self.categories is not None:
            self.register_buffer("first_codes", torch.tensor([0, *categories[:-1]]).cumsum(0))
            with torch.no_grad():
                for rows in self.categories.weight.split(categories):
                    rows.mul_(min(0.1, 0.5 / len(rows)))  # among many labels, the rare ones would keep their noise
                    rows[0] = 0  # no training row has an unknown category
        width = 4 * numbers + 8 * len(categories)
        self.scales = nn.Parameter(torch.zeros(numbers + len(categories), 1))
        self.layers = nn.Sequential()
        for size in hidden:
            self.layers.extend([nn.Linear(width, size), nn.ReLU(), *([nn.Dropout(dropout)] if dropout else [])])
            width = size
        self.layers.append(nn.Linear(width, outputs))

    def start_from(self, x: Tensor, class_counts: Tensor | None) -> None:
        """Suit the initial weights to some training rows. Learning the classes' shares would bend all layers."""
        if self.numbers is not None:
            self.numbers.place_knots(x.reshape(x.shape[0], -1))
        if class_counts is not None:
            self.layers[-1].bias = nn.Parameter((class_counts / class_counts.sum()).log())

    def forward(self, x: Tensor, codes: Tensor | None = None) -> Tensor:
        """Without any column of numbers, `x` is the codes."""
        parts = [] if self.numbers is None else [self.numbers(x.reshape(x.shape[0], -1))]
        if self.categories is not None:
            parts.append(self.categories((x if codes is None else codes) + self.first_codes))
        scales = (1 + 15 * self.scales).split([part.shape[1] for part in parts])  # 15: to learn faster
        return self.layers(torch.cat([(part * scale).flatten(1) for part, scale in zip(parts, scales, strict=True)], 1))


def table(info: ModelInfo, hidden: Sequence[int] = (96, 96), dropout: float = 0.0, pieces: int = 32) -> nn.Module:
    sizes = list(info.categories.values())
    has_codes = bool(sizes) and min(sizes) > 1 and info.input_shapes[-1] == (len(sizes),)  # one-hot would be wider
    if has_codes and len(info.input_shapes) <= 2:
        numbers = sum(map(math.prod, info.input_shapes[:-1]))
    else:
        numbers, sizes = math.prod(_only_input(info, "table")), []
    _dropout_layers(dropout)
    (pieces,) = _checked_sizes([pieces], "pieces")
    return Table(numbers, sizes, pieces, _checked_sizes(hidden, "hidden", at_least=0), dropout, info.outputs)


def cnn(
    info: ModelInfo,
    channels: Sequence[int] = (16, 32),
    dropout: float = 0.25,
    batch_norm: bool = True,
    activation: str = "relu",
) -> nn.Module:
    """Convolution, BatchNorm, activation and max-pooling for each width, then dropout and a linear layer."""
    axes = _Axes(info, "cnn")
    layers: list[nn.Module] = [axes.first_layer]
    width, space = axes.count, axes.space
    for size in _checked_sizes(channels, "channels"):
        layers.append(axes.layer("Conv")(width, size, 3, padding=1, bias=not batch_norm))
        if batch_norm:
            layers.append(axes.layer("BatchNorm")(size))
        layers += [_activation_layer(activation), axes.layer("MaxPool")(2, ceil_mode=True)]
        width, space = size, [math.ceil(length / 2) for length in space]
    head = nn.Linear(width * math.prod(space), info.outputs)
    return nn.Sequential(*layers, nn.Flatten(), *_dropout_layers(dropout), head)


def resnet(info: ModelInfo, channels: Sequence[int] = (16, 32, 64), blocks: int = 1, dropout: float = 0.0) -> nn.Module:
    """He et al.'s CIFAR design, with 8 layers by default.

    A stage of `blocks` residual blocks for each width; every stage after the first halves the size.
    """
    axes = _Axes(info, "resnet")
    sizes = _checked_sizes(channels, "channels")
    width = sizes[0]
    layers: list[nn.Module] = [axes.first_layer, *_convolution(axes, axes.count, width, 3, 1), nn.ReLU()]
    for stage, size in enumerate(sizes):
        for block in range(_checked_sizes([blocks], "blocks")[0]):
            layers.append(_block(axes, width, size, stride=2 if stage and not block else 1))
            width = size
    pooling = axes.layer("AdaptiveAvgPool")(1)
    return nn.Sequential(*layers, pooling, nn.Flatten(), *_dropout_layers(dropout), nn.Linear(width, info.outputs))


def _block(axes: _Axes, before: int, after: int, *, stride: int) -> nn.Module:
    first, second = _convolution(axes, before, after, 3, stride), _convolution(axes, after, after, 3, 1)
    shortcut = _convolution(axes, before, after, 1, stride) if stride > 1 or before != after else []
    return Residual(nn.Sequential(*first, nn.ReLU(), *second), nn.Sequential(*shortcut))


def _convolution(axes: _Axes, before: int, after: int, size: int, stride: int) -> list[nn.Module]:
    convolution = axes.layer("Conv")(before, after, size, stride, padding=size // 2, bias=False)
    return [convolution, axes.layer("BatchNorm")(after)]


class Recurrent(nn.Module):
    """Gives one output for each sequence, from its last step before the padding."""

    def __init__(self, cell: str, features: int, hidden: int, layers: int, dropout: float, outputs: int) -> None:
        super().__init__()
        self.arguments = cell, features, hidden, layers, dropout, outputs
        self.cell = getattr(nn, cell)(
            features, hidden, layers, batch_first=True, dropout=dropout if layers > 1 else 0.0
        )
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
    _dropout_layers(dropout)
    (hidden,), (layers,) = _checked_sizes([hidden], "hidden"), _checked_sizes([layers], "layers")
    features = torch.Size(shapes[0][1:]).numel()
    return (Stepwise if info.per_step_outputs else Recurrent)(cell, features, hidden, layers, dropout, info.outputs)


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
        self.gates = nn.ModuleList(
            nn.Sequential(nn.Linear(size, hidden), nn.Sigmoid()) for _ in range(inputs if gated else 0)
        )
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
    shape = _only_input(info, "towers")
    if len(shape) != 2:
        raise InputError(f"towers needs rows of the shape (inputs, size), but they have {shape}.", "model")
    _dropout_layers(dropout)
    sizes = _checked_sizes([slots], "slots") + _checked_sizes([hidden], "hidden")
    return Towers(shape[0], shape[1], sizes[0], sizes[1], dropout, type(_activation_layer(activation)).__name__, gated)


def _only_input(info: ModelInfo, model_name: str) -> tuple[int, ...]:
    if len(info.input_shapes) != 1:
        raise InputError(
            f"{model_name} takes one array, but a row has {len(info.input_shapes)}. "
            "Name one in data.inputs, or use a model of your own.",
            "model",
        )
    return info.input_shape


def _activation_layer(name: str) -> nn.Module:
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        advice = suggest(str(name), _ACTIVATIONS)
        raise InputError(f'"{name}" is not an activation. {advice}', "model.args.activation")
    return _ACTIVATIONS[name]()


def _dropout_layers(rate: float) -> list[nn.Module]:
    if type(rate) not in (int, float) or not 0 <= rate < 1:
        raise InputError(f"dropout is {rate}, but must be at least 0 and below 1.", "model.args.dropout")
    return [nn.Dropout(rate)] if rate else []


def _checked_sizes(sizes: int | Sequence[int], name: str, *, at_least: int = 1) -> list[int]:
    listed = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
    whole = [size for size in listed if type(size) is int and size > 0]
    if whole != listed or len(whole) < at_least:
        raise InputError(
            f"{name} is {sizes}, but must be positive whole numbers, such as [32, 64].", f"model.args.{name}"
        )
    return whole


def source_code(model: nn.Module) -> str:
    """Return a module whose `build()` gives a model with the same `state_dict()` keys and the same outputs."""
    own = dict.fromkeys(kind for layer in model.modules() for kind in type(layer).__mro__[::-1] if _is_ours(kind))
    build = f"def build():\n    return {textwrap.indent(_expression(model), '    ').lstrip()}\n"
    return "\n\n".join([_HEAD, *map(inspect.getsource, own), build])


def _is_ours(kind: type) -> bool:
    return kind.__module__ == __name__


def _expression(layer: nn.Module) -> str:
    name = type(layer).__name__ if _is_ours(type(layer)) else f"nn.{type(layer).__name__}"
    if hasattr(layer, "arguments"):  # it builds its own children from these
        return f"{name}{layer.arguments!r}"
    if children := "".join(f"{_expression(child)},\n" for child in layer.children()):
        return f"{name}(\n{textwrap.indent(children, '    ')})"
    return f"{name}({layer.extra_repr()})"
