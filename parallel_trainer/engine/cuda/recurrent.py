"""Fits recurrent layers to cuDNN."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parallel_trainer.nested import map_leaves


def adapt_recurrent_layers(model: nn.Module, device: torch.device, *, autocast: bool) -> None:
    # cuDNN would move a layer's weights out of the flat vector. It copies them for each call instead.
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            vars(layer)["flatten_parameters"] = lambda: None
            if autocast:
                vars(layer)["forward"] = functools.partial(_in_float32, layer.forward, device.type)


def _in_float32(forward: Callable[..., Any], device_type: str, *args: Any, **kwargs: Any) -> Any:
    """Whichever type autocast is set to, it gives cuDNN float16, in which unscaled gradients can vanish."""
    args, kwargs = map_leaves(lambda x: x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x, (args, kwargs))
    with torch.autocast(device_type, enabled=False):
        return forward(*args, **kwargs)
