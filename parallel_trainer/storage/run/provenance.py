"""What a run records of its surroundings: the platform, the installed packages and the state of git."""

import functools
import os
import platform
import re
import subprocess
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from parallel_trainer import exact
from parallel_trainer.storage.run.record import GitState, RunRecord, Surroundings
from parallel_trainer.support import private_api

NUMERICS = 2
"""The numerics revision: this package's own part of the platform. It rises with each release that changes any bits."""

_PACKAGES = ("numpy", "scipy", "scikit-learn", "pillow")
_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_MAX_CPU_ISA",
    "NPY_DISABLE_CPU_FEATURES",
)


def current_platform() -> dict[str, str]:
    """Return all that the promise counts as the platform."""
    if exact.is_on():
        return {"numerics": str(NUMERICS), "arithmetic": "portable", **_versions()}
    found = {"numerics": str(NUMERICS), "torch": str(torch.__version__), **_versions()}
    found |= {"machine": platform.machine(), "cpu": _cpu(), "kernels": torch.backends.cpu.get_cpu_capability()}
    return found | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def is_portable(recorded: Mapping[str, str]) -> bool:
    """Tell the platform of a run that has the arithmetic of `train.portable`."""
    return "arithmetic" in recorded


@functools.cache
def _versions() -> dict[str, str]:
    """A process keeps the packages that it has loaded, so their metadata is parsed once."""
    found = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def surroundings() -> Surroundings:
    # The folder's name gives the version. Parsing each package's metadata takes a tenth of a second.
    folders = (private_api.metadata_folder(package).name for package in metadata.distributions())
    packages = dict(name.removesuffix(".dist-info").split("-", 1) for name in folders if name.endswith(".dist-info"))
    system = f"{platform.system()} {platform.release()}"
    return {"python": platform.python_version(), "system": system, "packages": dict(sorted(packages.items()))}


def changed_surroundings(record: RunRecord) -> list[str]:
    """Say what is no part of a portable run's platform, but may reach its bits through code that stays outside."""
    now = surroundings()
    pairs = {
        "torch": (record["packages"].get("torch"), now["packages"].get("torch")),
        "python": (record["python"], now["python"]),
        "system": (record["system"], now["system"]),
    }
    return [f"{name}: {old} → {new}" for name, (old, new) in pairs.items() if old != new]


def git_state(folder: Path) -> tuple[GitState | None, str]:
    """Return the commit and status of the repository that holds `folder`, if any, and its uncommitted diff."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        done = subprocess.run(command, capture_output=True, check=True, timeout=30, stdin=subprocess.DEVNULL)
        return done.stdout.decode(errors="replace")

    try:
        state: GitState = {"commit": git("rev-parse", "HEAD").strip(), "status": git("status", "--porcelain")}
        return state, git("diff", "--no-color", "--no-ext-diff", "HEAD") if state["status"] else ""
    except (OSError, subprocess.SubprocessError):
        return None, ""


def _cpu() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(("model name", "CPU part")):
                return line.partition(":")[2].strip()
    return platform.processor()


def changed_packages(record: RunRecord, imports: Collection[str]) -> list[str]:
    """Return a phrase for each installed package behind these top-level names that is not the recorded version."""
    old, new = ({_normalised(n): v for n, v in found["packages"].items()} for found in (record, surroundings()))
    changed = {name for name in old.keys() & new.keys() if old[name] != new[name]}
    changed -= {"torch", "parallel_trainer", *map(_normalised, _PACKAGES)}  # these are the platform
    owners = metadata.packages_distributions() if changed and imports else {}  # slow, and seldom needed
    used = changed & {_normalised(package) for name in imports for package in [name, *owners.get(name, ())]}
    return [f"{name}: {old[name]} → {new[name]}" for name in sorted(used)]


def _normalised(package: str) -> str:
    return re.sub(r"[-_.]+", "_", package).lower()
