"""GPUs: which ones a run uses, how a process is made deterministic on one, and what its failures mean.

A process that has used CUDA cannot be forked, so nothing here touches a GPU until `use_deterministic_gpu` is called.
"""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Literal, NamedTuple

import torch
import torch.multiprocessing
from torch import Tensor, nn

from parallel_trainer.engine.portable_kernels import pin_portable_kernels
from parallel_trainer.environment import usable_cpus
from parallel_trainer.errors import InputError, TrainingError
from parallel_trainer.text import counted, listing
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.model.flat_model import FlatModel

_NO_KERNEL = re.compile(r"(.+?) does not have a deterministic implementation")


class Gpus(NamedTuple):
    """The devices of a run, such as "cuda:0", and what they add to its platform. Both are empty on the CPU."""

    devices: Sequence[str] = ()
    platform: dict[str, str] = {}  # noqa: RUF012

    def workers(self, threads: int | None) -> int:
        """Return the number of workers: by default one for each GPU, or else for each CPU."""
        return threads or len(self.devices) or usable_cpus()

    def for_workers(self, workers: int) -> list[str]:
        """Return each worker's device. They take turns, so that no GPU has two before all have one."""
        return [self.devices[worker % len(self.devices)] for worker in range(workers)] if self.devices else []


def choose_gpus(wanted: Sequence[int] | Literal["all"] | None) -> Gpus:
    """Check `--gpus` against the GPUs that this process can see."""
    if wanted is None:
        return Gpus()
    models, libraries = visible_gpus()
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
    return Gpus([f"cuda:{number}" for number in numbers], {"gpu": models[numbers[0]], **libraries})


def visible_gpus() -> tuple[list[str], dict[str, str]]:
    """Return the model of each visible GPU, and the libraries and settings that move their bits."""
    if torch.version.cuda is None:
        raise InputError(
            f"--gpus needs CUDA, and torch {torch.__version__} was built without it. "
            "Install a CUDA build of PyTorch, or leave --gpus out to train on the CPU."
        )
    try:
        if torch.cuda.is_initialized():  # the caller's own process, under debug=True
            return _query_gpus()
        with ProcessPoolExecutor(1, torch.multiprocessing.get_context("fork")) as child:
            return child.submit(_query_gpus).result()
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"--gpus was given, but CUDA cannot start{_visibility()}: {error}\n"
            "Check nvidia-smi and the driver, or leave --gpus out to train on the CPU."
        ) from None


def use_deterministic_gpu(device: torch.device) -> None:
    """Make `device` this process's GPU, with deterministic kernels only. It undoes what a model's file has set."""
    if device.type != "cuda":
        return
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.cuda.set_device(device)
    torch.cuda.init()  # from here on, addresses seed its generator too
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False  # PyTorch's defaults


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all that this process asked of it, so that another may read the results."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def build_flat_model(
    fold: Fold,
    device: str | None,
    allocate: Callable[[int], Tensor],
    open_weights: Callable[[], Tensor] | None = None,
    *,
    publish: bool = True,
) -> FlatModel:
    """Build the model on the CPU. On a `device`, its weights are new memory, or those that `open_weights` gives."""
    model = fold.build_model()
    pin_portable_kernels()
    if device is None:
        return FlatModel(model, fold.trial.dtype, allocate, publish=publish)
    use_deterministic_gpu(torch.device(device))
    if fold.trial.loss_module is not None:
        fold.trial.loss_module.to(device)
    # cuDNN would move a recurrent layer's weights out of the flat vector. It copies them for each call instead.
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters = lambda: None  # type: ignore[method-assign]

    def on_device(nbytes: int) -> Tensor:
        return open_weights() if open_weights else torch.zeros(nbytes, dtype=torch.uint8, device=device)

    return FlatModel(model, fold.trial.dtype, allocate, publish=publish, on_device=on_device)


def explain_gpu_error(error: Exception) -> Exception:
    """Return an error that names the cure for a GPU's usual failures, or else `error` itself."""
    # A built-in loss turns its kernel's error into one about shapes, so look behind it too.
    for cause in filter(None, (error, error.__context__)):
        where = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
        if isinstance(cause, torch.OutOfMemoryError):
            return TrainingError(
                f"The GPU ran out of memory: {'. '.join(str(cause).split('. ')[:2]).rstrip('.')}.{where}\n"
                "Lower train.shard_size (or evaluation.shard_size, in evaluation), or put fewer workers on each GPU "
                "with --threads."
            )
        if isinstance(cause, RuntimeError) and (found := _NO_KERNEL.match(str(cause))):
            return InputError(
                f"{found[1]} has no deterministic kernel on the GPU, so the result could not be repeated.{where}\n"
                "Replace the operation (the documentation of torch.use_deterministic_algorithms lists them), or "
                "train without --gpus.",
                "model",
            )
    return error


def _query_gpus() -> tuple[list[str], dict[str, str]]:
    torch.cuda.init()  # raises if there is no GPU
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    # Random streams depend on the number of multiprocessors, in which slices of one card differ.
    models = [f"{gpu.name}, {gpu.multi_processor_count} SMs" for gpu in found]
    return models, {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version()), "tf32": "cudnn only"}


def _visibility() -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return "" if visible is None else f' with CUDA_VISIBLE_DEVICES="{visible}"'
