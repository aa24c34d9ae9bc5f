"""Settings that take effect only if they are in place before the interpreter or torch starts."""

import os

# Math libraries sum in an order that depends on their thread count, and user code that walks a set of
# strings depends on the hash seed.
PINNED = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}

# By default glibc hands each large activation back to the kernel, and faults it in again a shard later.
_TUNING = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def coordinator_environment() -> dict[str, str]:
    """Return the environment variables that a coordinator must be started with."""
    return {**_TUNING, **os.environ, **PINNED}


def usable_cpus() -> int:
    """Return the number of CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
