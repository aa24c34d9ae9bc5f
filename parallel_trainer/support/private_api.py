"""Every use of a name that PyTorch, Dask or Python does not promise to keep. A test holds each to its meaning.

Torch is imported where it is used, since a Dask worker loads this module and must not load torch.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn


def own_parameters(module: "nn.Module") -> MutableMapping[str, Any]:
    """Return the live mapping behind a module's parameter attributes. Writing to it passes no check or hook."""
    return module._parameters


def own_buffers(module: "nn.Module") -> MutableMapping[str, Any]:
    """As `own_parameters`, for its buffers."""
    return module._buffers


def is_persistent(module: "nn.Module", buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def state_reductions(metric: Any) -> dict[str, Callable[["Tensor"], "Tensor"] | None]:
    """Return how a torchmetrics object joins each of its states, once they are stacked."""
    return dict(metric._reductions)


def batch_norm_class() -> Any:
    """Return the base class of every BatchNorm layer."""
    from torch.nn.modules.batchnorm import _BatchNorm

    return _BatchNorm


def dropout_class() -> Any:
    """Return the base class of every dropout layer."""
    from torch.nn.modules.dropout import _DropoutNd

    return _DropoutNd


def is_compiled(module: "nn.Module") -> bool:
    """Tell the result of `torch.compile(module)`, or a module after its own `compile()`."""
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


def is_rnn_weight_cache(attribute: str) -> bool:
    """Tell the plain attributes in which a recurrent layer lists its own parameters."""
    return attribute.startswith("_flat_weight")


def write_count(tensor: "Tensor") -> int:
    """Return a number that rises with each write in place."""
    return tensor._version


def set_data(tensor: "Tensor", data: "Tensor") -> None:
    """Point a tensor at other memory, even if its class overrides `.data`."""
    import torch

    torch._C.TensorBase.data.__set__(tensor, data)  # type: ignore[attr-defined]


def memory_format(tensor: "Tensor") -> "torch.memory_format":
    """Return the format that torch's kernels take a tensor to have, also where its strides fit both."""
    from torch._prims_common import suggest_memory_format

    return suggest_memory_format(tensor)


def foreach_copy(targets: Sequence["Tensor"], sources: Sequence["Tensor"]) -> None:
    import torch

    torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]


def foreach_sum(lefts: Sequence["Tensor"], rights: Sequence["Tensor"]) -> list["Tensor"]:
    import torch

    return list(torch._foreach_add(lefts, rights))  # type: ignore[call-overload]


@functools.cache
def fused_step(rule: str) -> Callable[..., None]:
    """Return the kernel behind `torch.optim`'s `fused=True`, for "sgd", "adam" or "adamw"."""
    import torch

    return getattr(torch, f"_fused_{rule}_")


def safe_softmax(scores: "Tensor", axis: int) -> "Tensor":
    """Return attention's softmax, which is 0 in a row that is all minus infinity."""
    import torch

    return torch._safe_softmax(scores, axis)


def assert_true(condition: "Tensor") -> None:
    """Raise unless a tensor of one element is true, from within an operator."""
    import torch

    torch._assert_async(condition)


def intercept_operators(handler: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Any:
    """Return a context in which `handler(operator, args, kwargs)` gets each call below autograd and autocast."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Intercepting(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:  # hiding from the compiler would import it, which takes seconds
            return False

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handler(operator, args, kwargs or {})

    return Intercepting()


def without_interception() -> Any:
    """Return a context in which no handler of `intercept_operators` gets a call."""
    import torch

    return torch._C._DisableTorchDispatch()


def swap_truncated_normal(function: Callable[..., "Tensor"]) -> Callable[..., "Tensor"]:
    """Put `function` behind `nn.init.trunc_normal_`, however that was imported. Returns the one that was there."""
    from torch.nn import init

    before, init._no_grad_trunc_normal_ = init._no_grad_trunc_normal_, function
    return before


def is_in_backward_pass() -> bool:
    import torch

    return torch._C._current_graph_task_id() != -1


def function_modes() -> list[Any]:
    """Return the `TorchFunctionMode`s that this thread has entered, the outermost first."""
    from torch.overrides import _get_current_function_mode_stack

    return _get_current_function_mode_stack()


class ProfiledCall(NamedTuple):
    name: str  # such as "aten::add", or a node of the backward pass
    calls: list["ProfiledCall"]


@contextmanager
def profiled_calls() -> Iterator[list[ProfiledCall]]:
    """Give a list that holds, once the context has ended, the operators that this thread called within it.

    It is the legacy profiler, because `torch.profiler` is slow to start, logs to stderr and may start CUDA.
    """
    from torch._C import _autograd, _profiler

    extras = False, False, False, False, False  # shapes, memory, stacks, flops and modules
    config = _profiler.ProfilerConfig(_profiler.ProfilerState.CPU, *extras, _profiler._ExperimentalConfig())
    open_calls = [ProfiledCall("", [])]
    _autograd._enable_profiler_legacy(config)
    try:
        yield open_calls[0].calls
    finally:
        threads = _autograd._disable_profiler_legacy()
    own = next(events for events in threads if events and events[0].name() == "__start_profile")
    for event in own:
        kind = str(event.kind())  # which torch's stubs call an int
        if kind == "push":
            open_calls.append(ProfiledCall(event.name(), []))
            open_calls[-2].calls.append(open_calls[-1])
        elif kind == "pop":
            open_calls.pop()


def overloads_of(name: str) -> list[Any]:
    """Return the forms of an ATen operator that the dispatcher knows, which leaves out TorchScript's own."""
    import torch

    packet = getattr(torch.ops.aten, name)
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    return [one for one in overloads if torch._C._dispatch_has_kernel(one.name())]


def is_composite(operator: Any) -> bool:
    """Tell an operator that is written as calls of others, above autograd."""
    import torch

    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def schema_of(operator: Any) -> Any:
    return operator._schema


def kernel_of(operator: Any) -> Callable[..., Any]:
    """Return the function behind an operator, which saves a call."""
    return operator._op


def below_autograd() -> Any:
    """Return a context in which operators skip autograd. Unlike `no_grad`, it changes no kernel's choices."""
    import torch

    return torch._C._AutoDispatchBelowADInplaceOrView()


def tensor_hooks(tensor: "Tensor") -> list[Any]:
    """Return the mappings of a tensor's hooks, or None for each: on its gradient, and after that is accumulated."""
    return [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


def global_module_hooks() -> list[Any]:
    """Return the live mappings of the hooks that every module calls."""
    from torch.nn.modules import module

    kinds = "forward_pre", "forward", "backward_pre", "backward"
    return [getattr(module, f"_global_{kind}_hooks") for kind in kinds]


def calling_frame() -> FrameType | None:
    """As `inspect.currentframe`, without a call that a profiler would see."""
    return sys._getframe(1)


def set_locals(frame: FrameType, values: Mapping[str, Any]) -> None:
    """Assign to a running function's variables, as a debugger does. Before Python 3.13, `f_locals` is a copy."""
    frame.f_locals.update(values)
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


def use_deterministic_algorithms() -> None:
    """As torch's function of this name, which spends seconds on importing the compiler's settings."""
    import torch

    os.environ["TORCHINDUCTOR_DETERMINISTIC"] = "1"
    if "torch._inductor.config" in sys.modules:
        torch.use_deterministic_algorithms(True)
    else:
        torch._C._set_deterministic_algorithms(True)


def on_cuda_out_of_memory(observer: Callable[..., None]) -> None:
    """Have torch call `observer(device, nbytes, …)` before it raises its own error."""
    import torch

    torch._C._cuda_attach_out_of_memory_observer(observer)  # type: ignore[attr-defined]


def set_allocator_settings(settings: str) -> None:
    """Take settings in the form of PYTORCH_ALLOC_CONF, for the GPU memory that is allocated from now on."""
    import torch

    torch._C._accelerator_setAllocatorSettings(settings)


def release_cuda_ipc_counter(handle: Any, offset: int) -> None:
    """Count off a reference to shared CUDA memory, as its receiver would have done had it not died."""
    import torch

    torch.UntypedStorage._release_ipc_counter_cuda(handle, offset)


def dask_cancellation(worker: Any) -> Callable[[], bool]:
    """Within a Dask task, return a function that tells whether the task has been cancelled."""
    task = worker.state.tasks[worker.get_current_task()]
    return lambda: task.state == "cancelled"


def metadata_folder(distribution: metadata.Distribution) -> Path:
    return getattr(distribution, "_path", Path())


def memory_map(array: Any) -> Any:
    """Return the `mmap` behind a NumPy array, or None."""
    return getattr(array, "_mmap", None)
