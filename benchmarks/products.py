"""The part of a step that no trainer can save: its matrix products and convolutions."""

import statistics

import torch
from torch import Tensor, nn

_KERNELS = "mm", "addmm", "bmm", "mkldnn_convolution", "convolution_backward"
_FUSED = "mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"  # an LSTM's products cannot be told from the rest of it
_STEPS = 15


def product_seconds(model: nn.Module, batch: Tensor) -> float:
    """Return their time in one plain step on one thread, with convolutions in their faster layout."""
    torch.set_num_threads(1)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    names, times = {f"aten::{name}" for name in _KERNELS + _FUSED}, []
    for _ in range(_STEPS):
        with torch.profiler.profile() as profile:
            model(batch).sum().backward()
        times.append(sum(event.self_cpu_time_total for event in profile.events() if event.name in names))
    return statistics.median(times) / 1e6
