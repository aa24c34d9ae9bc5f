"""Copies to and from a GPU that do not wait for it. A process that waits cannot queue the kernels that come next."""

import torch
from torch import Tensor

_CPU = torch.device("cpu")


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on `device`. The original may be overwritten at once."""
    if device == _CPU and tensor.is_cpu:
        return tensor
    if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Return the tensor on the CPU. One that comes from a GPU has its values only after `synchronize`."""
    return tensor if tensor.is_cpu else tensor.detach().to("cpu", non_blocking=True)


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all that this process asked of it."""
    if device.index is not None:
        torch.get_device_module(device).synchronize(device)
