"""Which of a model's state a weights file holds, and how a new model becomes the one that was saved.

A file holds the dense tensors of `state_dict()`. The rest, such as a sparse adjacency matrix or the value of
`get_extra_state`, cannot change in training, so it is as the model's factory makes it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parallel_trainer.support.seeds import Purpose

_AS_REALS = ":complex"  # after the name of a complex128 tensor, for which safetensors has no type


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_quantized or value.is_nested)


def dense_state(model: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in model.state_dict().items() if is_dense(value)}


def load_state(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Raises RuntimeError unless the tensors are those of `dense_state`."""
    state = model.state_dict()  # loaded in place, since it also carries each layer's version
    for name in [name for name, value in state.items() if is_dense(value) or nn.parameter.is_lazy(value)]:
        del state[name]
    # A loss's parameters are saved with the model's, but a model that only predicts has no loss.
    state.update(
        {name: value for name, value in tensors.items() if not name.startswith("loss/") or hasattr(model, name)}
    )
    model.load_state_dict(state)


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Give a model the types that it trains in. `Module.to` would make its complex parameters real."""
    model.double() if dtype == torch.float64 else model.float()
    for parameter in model.parameters():
        if parameter.is_complex():
            parameter.data = parameter.data.to(dtype.to_complex())


def convolutions(model: nn.Module) -> list[nn.Conv2d | nn.ConvTranspose2d]:
    return [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)]


def to_channels_last(model: nn.Module) -> None:
    for layer in convolutions(model):
        layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def restored(
    model: nn.Module, weights: Mapping[str, Tensor], dtype: torch.dtype, epoch: int, seed: Callable[..., object]
) -> nn.Module:
    """Return the model as it was after `epoch`, in evaluation mode. `seed` takes an address within the fold."""
    cast(model, dtype)
    load_state(model, weights)
    set_epoch = getattr(model, "set_epoch", None)
    if callable(set_epoch):
        seed(Purpose.EPOCH, epoch)
        with torch.no_grad():
            set_epoch(epoch)
        load_state(model, weights)  # what it did to the buffers is not kept in training either
    return model.eval()


def force_restarts(model: nn.Module, steps: int) -> bool:
    """Set R in every layer that has one, the user's own too. Returns whether there is any."""
    layers = [layer for layer in model.modules() if hasattr(layer, "reinitialise_every")]
    for layer in layers:
        vars(layer)["reinitialise_every"] = steps
    return bool(layers)


def to_storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return dict(
        (name + _AS_REALS, torch.view_as_real(tensor)) if tensor.dtype == torch.complex128 else (name, tensor)
        for name, tensor in tensors.items()
    )


def from_stored(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name.removesuffix(_AS_REALS): torch.view_as_complex(tensor) if name.endswith(_AS_REALS) else tensor
        for name, tensor in tensors.items()
    }
