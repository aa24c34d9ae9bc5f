"""Takes the noise out of a forward pass, so that a batch can be compared with its shards, which draw other numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from parallel_trainer.training.model.batch_norm import batch_norm_layers
from parallel_trainer.training.model.edits import dropout_rates, keep_in_eval_mode

_UNIFORM_OR_NORMAL = {"rand", "rand_like", "uniform_", "randn", "randn_like", "normal_", "exponential_"}
_DRAW = 0.625  # above the usual rates of dropout, and not 0, which would cut a noise scale off from its gradient


class WithoutNoise(TorchFunctionMode):
    """Within it, dropout drops nothing and torch's usual draws are constants.

    Unless `batch_statistics` are kept, BatchNorm normalises nothing.
    """

    def __init__(self, *, batch_statistics: bool) -> None:
        self._batch_statistics = batch_statistics

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if "dropout" in name or name == "rrelu":
            return args[0] if args else kwargs["input"]
        if name == "batch_norm" and not self._batch_statistics and "training" in kwargs:
            mean, variance = args[0].new_zeros(args[0].shape[1]), args[0].new_ones(args[0].shape[1])
            return function(args[0], mean, variance, **kwargs | {"training": False})
        if name == "scaled_dot_product_attention":
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            elif "dropout_p" in kwargs:
                kwargs = kwargs | {"dropout_p": 0.0}
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            if name in _UNIFORM_OR_NORMAL:
                result.detach().fill_(_DRAW)
            elif name in ("bernoulli", "bernoulli_"):
                result.detach().fill_(1)
        return result


def silence_dropout(model: nn.Module) -> None:
    """Do to fused and scripted layers what `WithoutNoise` cannot, as it does not see inside them."""
    for layer, attribute in dropout_rates(model):
        setattr(layer, attribute, 0.0)
    for layer in model.modules():
        if isinstance(layer, torch.jit.ScriptModule) and "Dropout" in layer.original_name:
            keep_in_eval_mode(layer)


def silence_batch_norm(model: nn.Module) -> None:
    for layer in batch_norm_layers(model).values():
        keep_in_eval_mode(layer)
