"""GPUs made of CPUs, which hold the code to CUDA's rules.

A tensor is on GPU n if its storage is tagged with n, and then reports the device "cpu:n". A stand-in refuses tensors
of two devices, `.numpy()`, and the kernels that CUDA has no deterministic form of. It notes each wait for the device,
and a copy to the CPU that does not wait holds rubbish until something does. As on any machine with a GPU, a process
that has taken a backward pass or an optimizer's step can no longer fork.
"""

import os
import sys
import warnings
from pathlib import Path

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from parallel_trainer.engine import devices
from parallel_trainer.engine.cuda import determinism, kernels
from parallel_trainer.engine.workers import worker
from parallel_trainer.execution import local
from parallel_trainer.inference import saved_models
from parallel_trainer.training.loop import train as loop

# The commoner of the kernels that torch.use_deterministic_algorithms lists, as of torch 2.11.
NOT_DETERMINISTIC = {
    *("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward", "max_pool3d_with_indices_backward"),
    *("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward", "avg_pool3d_backward"),
    *("grid_sampler_2d_backward", "upsample_linear1d_backward", "reflection_pad1d_backward"),
    *("upsample_bicubic2d_backward", "fractional_max_pool2d_backward", "_ctc_loss_backward"),
}
_READ_VALUES = {"item", "tolist", "equal", "allclose", "nonzero", "unique", "masked_select", "new_tensor"} | {
    f"__{name}__" for name in ("int", "float", "bool", "index", "format")
}
_TAKE_TWO_DEVICES = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to"}

_waits, _arriving, _kept = [], [], []


def strict_gpus():
    """A hook that gives `--gpus` stand-ins. Each process notes in devices.txt which one it takes."""

    def choose(numbers):
        return devices.Gpus([f"cpu:{n}" for n in numbers], {"gpu": "stand-in"}) if numbers else devices.Gpus()

    local.choose_gpus = saved_models.choose_gpus = choose
    determinism.use_deterministic_gpu = _use
    open_handle = worker.open_handle
    worker.open_handle = lambda *arguments: _tagged(open_handle(*arguments), _kept[0])
    register_optimizer_step_pre_hook(lambda *given: _start())
    run_backward = torch.autograd._engine_run_backward
    torch.autograd._engine_run_backward = lambda *given, **named: _start() or run_backward(*given, **named)


def _start():
    def refuse():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    os.fork = refuse


def counting_waits():
    """As `strict_gpus`, and waits.txt gets a line for each round, with the places that waited since the last."""
    strict_gpus()
    apply = loop._train_round

    def noting(*arguments):
        lines = apply(*arguments)
        with Path("waits.txt").open("a") as file:
            print(*_waits, file=file)
        _waits.clear()
        return lines

    loop._train_round = noting


def _use(device):
    _start()
    if device.index not in _kept[:1]:
        with Path("devices.txt").open("a") as file:
            print(device.index, file=file)
    if not _kept:
        refusals = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings(action="ignore"):
            for name in NOT_DETERMINISTIC - kernels.BACKWARD_KERNELS.keys():
                refusals.impl(name, lambda *given, name=name: _refuse(name), "CPU")
        _kept.extend([None, refusals, kernels.replace_kernels("CPU"), _Strict().__enter__()])
        torch.cpu.synchronize = lambda device=None: _wait()
        # No mode sees inside a scripted module.
        torch.jit.ScriptModule.__call__ = lambda *given: _tagged(torch.nn.Module.__call__(*given), _kept[0])
    _kept[0] = device.index


def _refuse(name):
    raise RuntimeError(f"{name}_cuda does not have a deterministic implementation")


def _wait():
    frame = sys._getframe()
    while any(part in frame.f_code.co_filename for part in ("/torch/", "strict_gpu.py", "transfers.py")):
        frame = frame.f_back
    _waits.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
    with torch._C.DisableTorchFunction():
        while _arriving:
            Tensor.copy_(*_arriving.pop())


def _tensors(value):
    if isinstance(value, Tensor):
        return [] if torch.nn.parameter.is_lazy(value) or value.is_meta else [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [tensor for item in items for tensor in _tensors(item)]


def _memory(tensor):
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _gpu_of(tensor):
    return getattr(_memory(tensor), "gpu", None)


def _tagged(value, gpu):
    for tensor in _tensors(value):
        _memory(tensor).gpu = gpu
    return value


class _Strict(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            return _attribute(function, args[0])
        if name in _TAKE_TWO_DEVICES or (not (tensors := _tensors((args, kwargs))) and kwargs.get("device") is None):
            return function(*args, **kwargs)
        if name in ("to", "cpu"):
            return _moved(function, *args, **kwargs)
        if kwargs.get("device") is not None:
            if (gpu := torch.device(kwargs["device"]).index) is not None and name in ("tensor", "as_tensor"):
                _wait()
            return _tagged(function(*args, **kwargs), gpu)
        if not (gpus := set(map(_gpu_of, tensors)) - {None}):
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda device type tensor to numpy")
        if name == "copy_":
            if None in map(_gpu_of, tensors) and not kwargs.get("non_blocking"):
                _wait()
            return function(*args, **kwargs)
        if name in ("__getitem__", "__setitem__") and _gpu_of(args[0]) is not None:
            if any(index.dtype == torch.bool or _gpu_of(index) is None for index in _tensors(args[1])):
                _wait()
        elif len(gpus) > 1 or any(tensor.ndim and _gpu_of(tensor) is None for tensor in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if name in _READ_VALUES:
            _wait()
        return _tagged(function(*args, **kwargs), gpus.pop())


def _attribute(getter, tensor):
    value, name = getter(tensor), getattr(getter.__self__, "__name__", "")
    if not _tensors(tensor) or (gpu := _gpu_of(tensor)) is None:
        return value
    return {"device": torch.device("cpu", gpu), "is_cpu": False}.get(name, _tagged(value, gpu))


def _moved(function, tensor, *args, **kwargs):
    if not _tensors(tensor):
        return function(tensor, *args, **kwargs)
    source = target = _gpu_of(tensor)
    for given in ["cpu"] * (function.__name__ == "cpu") + [*args, kwargs.get("device")]:
        if isinstance(given, Tensor | str | torch.device):
            target = _gpu_of(given) if isinstance(given, Tensor) else torch.device(given).index
    dtypes = [getattr(given, "dtype", given) for given in (*args, kwargs.get("dtype"))]
    dtype = next((given for given in dtypes if isinstance(given, torch.dtype)), tensor.dtype)
    options = {"memory_format": kwargs.get("memory_format", torch.preserve_format)}
    result = _tagged(tensor.to(dtype, copy=source != target or kwargs.get("copy", False), **options), target)
    if source != target and not kwargs.get("non_blocking"):
        _wait()
    elif source != target and target is None:
        _arriving.append((result, result.clone()))
        result.untyped_storage().fill_(0x7F)
    return result
