"""Holds a process to one GPU, and to kernels that depend on neither timing nor free memory; recurrent layers too."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parallel_trainer.engine.cuda.kernels import replace_kernels
from parallel_trainer.support import private_api
from parallel_trainer.support.nested import map_leaves

# Variables by which CUDA's libraries choose other kernels. Those that are set are part of the platform.
_VARIABLES = (
    "CUBLASLT_WORKSPACE_SIZE",
    "CUDNN_CONV_WSCAP_DBG",
    "DISABLE_ADDMM_CUDA_LT",
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_BLAS_PREFER_CUBLASLT",
    "TORCH_CUDNN_USE_HEURISTIC_MODE_B",
    "TORCH_CUDNN_V8_API_DISABLED",
)


def library_settings() -> dict[str, str]:
    """Return what decides a GPU's bits, apart from its model."""
    versions = {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version()), "tf32": "cudnn only"}
    return versions | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def use_deterministic_gpu(device: torch.device) -> None:
    """Make `device` this process's GPU, with deterministic kernels only. It undoes what a model's file has set."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.cuda.set_device(device)
    torch.cuda.init()  # from here on, addresses seed its generator too
    private_api.use_deterministic_algorithms()
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    set_tf32(for_cudnn=True)  # PyTorch's default
    torch.autograd.set_multithreading_enabled(False)  # one device needs no second thread, and handing over is slow
    replace_kernels("CUDA")
    _never_work_around_full_memory()


def set_tf32(*, for_cudnn: bool) -> None:
    """Matrix products never use it. Were only the GPU's flag cleared, asking torch for their precision would raise."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = for_cudnn


@functools.cache
def _never_work_around_full_memory() -> None:
    """When cuDNN gets no workspace, torch takes another algorithm. It does not catch an error raised from Python."""

    def refuse(device: int, nbytes: int, *others: int) -> None:
        if nbytes <= torch.cuda.get_device_properties(device).total_memory:  # or no GPU of this model has room
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes / 2**20:,.0f} MiB.")

    private_api.on_cuda_out_of_memory(refuse)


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
