"""The CPUs and the memory that this process may use, which a container or a batch system may limit."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cpus() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([count, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    """Return bytes, whether they are free or not."""
    limits = [limit for (limit,) in (*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes"))]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        limits.append(address_space)
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *limits])


def gibibytes(nbytes: float) -> str:
    return f"{nbytes / 2**30:,.1f} GiB"


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for our control group and each above it. Version 2 names no controller."""
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                with suppress(OSError, ValueError):  # "max" is no limit, and neither is -1
                    texts = [(_GROUPS / controller / level / name).read_text() for name in names]
                    numbers = list(map(int, " ".join(texts).split()))
                    if min(numbers, default=0) > 0:
                        yield numbers
