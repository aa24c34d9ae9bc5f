"""Which GPUs a run uses, and how a model gets onto one.

A process that has used CUDA cannot be forked, so nothing here touches a GPU until a model is built.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
import torch.multiprocessing
from torch import Tensor, nn

from parallel_trainer.engine.cuda import determinism
from parallel_trainer.engine.cuda.determinism import adapt_recurrent_layers
from parallel_trainer.interface.requests import MAX_THREADS
from parallel_trainer.processes.forked_call import call_in_fork
from parallel_trainer.support import private_api
from parallel_trainer.support.environment import return_free_memory
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.machine import usable_cpus
from parallel_trainer.support.text import counted, listing
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.freezing import frozen_parameters
from parallel_trainer.training.fold.trial import loss_modules
from parallel_trainer.training.model.flat_model import FlatModel

_COMPUTE_MODE, _EXCLUSIVE_PROCESS = 20, 3  # as cuda.h numbers them


class Gpus(NamedTuple):
    """The devices of a run, such as "cuda:0", and what they add to its platform. Both are empty on the CPU."""

    devices: Sequence[str] = ()
    platform: dict[str, str] = {}  # noqa: RUF012
    exclusive: bool = False  # whether a GPU admits one process only

    @property
    def first(self) -> str | None:
        return self.devices[0] if self.devices else None

    def workers(self, threads: int | None) -> int:
        """Return the number of workers: by default one for each GPU, or else for each CPU."""
        return threads or len(self.devices) or min(usable_cpus(), MAX_THREADS)

    def for_workers(self, workers: int) -> list[str]:
        """Return each worker's device. They take turns, so that no GPU has two before all have one."""
        return [self.devices[worker % len(self.devices)] for worker in range(workers)] if self.devices else []


class VisibleGpus(NamedTuple):
    models: list[str]
    exclusive: list[bool]
    libraries: dict[str, str]  # and their settings, which change the bits too


def choose_gpus(wanted: Sequence[int] | Literal["all"] | None) -> Gpus:
    """Check `--gpus` against the GPUs that this process can see."""
    if wanted is None:
        return Gpus()
    models, exclusive, libraries = visible_gpus()
    numbers = range(len(models)) if wanted == "all" else wanted
    if missing := [number for number in numbers if number >= len(models)]:
        raise InputError(
            f"There is no GPU {missing[0]}: {counted(models, 'GPU')} can be seen{_visibility()}, numbered from 0. "
            "Correct --gpus."
        )
    if len({models[number] for number in numbers}) > 1:
        raise InputError(
            f"--gpus mixes models ({listing(f'{number}: {models[number]}' for number in numbers)}), and each model "
            "gives other bits. List GPUs of one model."
        )
    platform = {"gpu": models[numbers[0]], **libraries}
    return Gpus([f"cuda:{number}" for number in numbers], platform, any(exclusive[number] for number in numbers))


def visible_gpus() -> VisibleGpus:
    if torch.version.cuda is None:
        raise InputError(
            f"--gpus needs CUDA, and torch {torch.__version__} was built without it. "
            "Install a CUDA build of PyTorch, or leave --gpus out to use the CPU."
        )
    if torch.cuda.is_initialized():  # the caller's own process, under debug=True
        return _query_gpus()
    return call_in_fork(_query_gpus, "lists the GPUs")


def build_flat_model(
    fold: Fold,
    device: str | None,
    allocate: Callable[[int], Tensor],
    open_weights: Callable[[], Tensor] | None = None,
    *,
    publish: bool = True,
) -> FlatModel:
    """Build and `flatten` the model. The process is set up after the factory too, which may have changed that."""
    if device is not None:
        determinism.use_deterministic_gpu(torch.device(device))  # for a factory that draws on the GPU
    model = fold.build_model(to_train=True)
    if device is not None:
        determinism.use_deterministic_gpu(torch.device(device))
    flat_model = flatten(fold, model, device, allocate, open_weights, publish=publish)
    if flat_model.frozen:
        return_free_memory()  # that held the factory's weights
    return flat_model


def flatten(
    fold: Fold,
    model: nn.Module,
    device: str | None,
    allocate: Callable[[int], Tensor],
    open_weights: Callable[[], Tensor] | None = None,
    *,
    publish: bool = True,
) -> FlatModel:
    """On a `device`, the weights are new memory, or those that `open_weights` gives."""
    frozen = frozen_parameters(fold.trial, model)
    if device is None:
        return FlatModel(model, fold.trial.dtype, allocate, frozen=frozen, publish=publish)
    for module in loss_modules(fold.trial, model):
        module.to(device)
    if fold.config.model.lightning:
        model.to(device)  # which it notes as its `device`
    adapt_recurrent_layers(model, torch.device(device), autocast=fold.config.train.precision == "bfloat16")

    def on_device(nbytes: int) -> Tensor:
        return open_weights() if open_weights else shareable_zeros(nbytes, torch.uint8, device)

    return FlatModel(model, fold.trial.dtype, allocate, frozen=frozen, publish=publish, on_device=on_device)


def shareable_zeros(size: int, dtype: torch.dtype, device: str) -> Tensor:
    """Return memory that a worker can open. For an expandable segment it would need a right that containers refuse."""
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    if "expandable_segments:True" not in settings.replace(" ", ""):
        return torch.zeros(size, dtype=dtype, device=device)
    private_api.set_allocator_settings("expandable_segments:False")
    try:
        return torch.zeros(size, dtype=dtype, device=device)
    finally:
        private_api.set_allocator_settings(settings)


def _query_gpus() -> VisibleGpus:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"--gpus was given, but CUDA cannot start{_visibility()}: {error}\n"
            "Check nvidia-smi and the driver, or leave --gpus out to use the CPU."
        ) from None
    numbers = range(torch.cuda.device_count())
    # Random streams depend on the number of multiprocessors, in which slices of one card differ.
    models = [f"{gpu.name}, {gpu.multi_processor_count} SMs" for gpu in map(torch.cuda.get_device_properties, numbers)]
    return VisibleGpus(models, list(map(_is_exclusive, numbers)), determinism.library_settings())


def _is_exclusive(number: int) -> bool:
    """Torch does not tell a GPU's compute mode, so ask the driver."""
    mode = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(mode), _COMPUTE_MODE, number)
    return mode.value == _EXCLUSIVE_PROCESS


def _visibility() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if visible is None else f' with CUDA_VISIBLE_DEVICES="{visible}"'
