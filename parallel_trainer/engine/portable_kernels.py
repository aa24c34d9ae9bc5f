"""The part of portable mode that is set inside torch. `environment.PORTABLE` is the part that must come before it.

oneDNN and NNPACK choose kernels by the CPU, so they are turned off. MKL's square root and inverse trigonometric
functions start from an instruction whose last bits differ between makers, even in MKL's compatible mode; NumPy's take
their place for every caller: the user's model, the optimizer, and the backward pass.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.support.environment import is_portable

_NUMPY_KERNELS = {"sqrt": np.sqrt, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan}
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)


def pin_portable_kernels() -> None:
    """In a process that was started in portable mode, make torch keep to it, whatever a model's file has set."""
    if is_portable():
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        torch.backends.nnpack.set_flags(False)
        _replace_kernels()


@functools.cache  # which also keeps the library, and so its kernels, alive
def _replace_kernels() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, function in _NUMPY_KERNELS.items():
            for form in (name, f"{name}_", f"{name}.out"):
                library.impl(form, _numpy_kernel(form, function, ()), "CPU")
        for form in ("pow.Tensor_Scalar", "pow_.Scalar", "pow.Tensor_Scalar_out"):
            library.impl(form, _numpy_kernel(form, np.sqrt, (0.5,)), "CPU")
    return library


def _numpy_kernel(name: str, function: Callable[..., Any], when: tuple[float, ...]) -> Callable[..., Tensor]:
    original, in_place = torch.library.get_kernel(f"aten::{name}", "CPU"), name.partition(".")[0].endswith("_")

    def kernel(values: Tensor, *arguments: Any, out: Tensor | None = None) -> Tensor:
        if arguments != when or values.dtype == torch.bfloat16 or values.is_complex():
            return original.call_boxed(_CPU, values, *arguments, **({} if out is None else {"out": out}))
        floats = values if values.is_floating_point() else values.to(torch.get_default_dtype())
        result = torch.empty_like(floats)
        with np.errstate(invalid="ignore"):
            function(floats.numpy(force=True), out=result.numpy())
        if (target := values if in_place else out) is None:
            return result
        return (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)

    return kernel
