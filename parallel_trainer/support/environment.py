"""What a process needs from the system: variables set before it starts, and a signal at its parent's death."""

import ctypes
import os
import signal
import sys

# Math libraries sum in an order that depends on their thread count, and user code that walks a set of
# strings depends on the hash seed.
PINNED = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "OMP_DYNAMIC": "FALSE",  # these three would give train.math_threads fewer threads than it asks for
    "MKL_DYNAMIC": "FALSE",
    "OMP_THREAD_LIMIT": "1024",
    "PYTHONHASHSEED": "0",
}

# By default glibc hands each large activation back to the kernel, and faults it in again a shard later.
_TUNING = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}

# Asked in the usual way, torch.cuda.is_available() in a model's file would leave the workers unable to use a GPU.
_TUNING["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

# Transformers would swap layers for kernels from its hub, by the module's mode and by what it can download.
_TUNING["USE_HUB_KERNELS"] = "0"

EAGER = "PARALLEL_TRAINER_EAGER"
"""Set to 1, nothing is traced or stacked."""

ALL_WORKERS = "PARALLEL_TRAINER_ALL_WORKERS"
"""Set to 1, a fold uses as many workers as it is offered, and is traced at once, whatever that costs."""

_PR_SET_PDEATHSIG = 1


def coordinator_environment() -> dict[str, str]:
    """Return the environment variables that a coordinator must be started with."""
    return {**_TUNING, **os.environ, **PINNED}


def is_set(switch: str) -> bool:
    return os.environ.get(switch, "") not in ("", "0")


def launched_ranks() -> tuple[int, int]:
    """Return this process's rank and the number of ranks: 0 and 1, unless torchrun or its like started it."""
    rank, count = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(count)) if rank.isdecimal() and count.isdecimal() and "MASTER_ADDR" in os.environ else (0, 1)


def die_with_parent() -> None:
    """On Linux, have the kernel kill this process, even if it is stopped or busy, when its parent dies."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def return_free_memory() -> None:
    """Have glibc hand its free pages back, which the thresholds above otherwise keep."""
    getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: None)(0)


def why_not_here() -> str | None:
    """Return what keeps this system from training, if anything does."""
    if sys.platform != "win32":
        return None
    return "parallel-trainer needs fork, which Windows lacks. Run it in WSL, which `wsl --install` sets up."
