"""Runs the GPU tests and the GPU benchmark with the Python and the torch that are already installed.

python -m tools.gpu_check

It goes on past a failure, ends within 8 minutes, and writes gpu-check.txt. Any other package that is missing goes
into a temporary folder. Without a network, point pip at a folder of wheels:
PIP_NO_INDEX=1 PIP_FIND_LINKS=wheels make gpu-check
"""

import importlib.metadata
import os
import re
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from parallel_trainer.support.machine import usable_cpus

ROOT = Path(__file__).parents[1]
REPORT = ROOT / "gpu-check.txt"

_TEST_SECONDS, _BENCHMARK_SECONDS, _GRACE_SECONDS = 270, 150, 10
_GIB_FOR_A_TEST = 4  # whose processes each hold a CUDA context
_SURVEY = """
import platform, torch
gpus = list(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
print(f"Python {platform.python_version()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
print(*(f"{gpu.name}, {gpu.total_memory >> 30} GiB" for gpu in gpus), sep="\\n")
exit(not gpus)
"""
_BENCHMARK = "import pathlib, sys, benchmarks.gpu; benchmarks.gpu.run(pathlib.Path(sys.argv[1]), repeats=2)"


def missing_packages():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for requirement in [
        *needed,
        "hypothesis",
        "lmdb",
        "protobuf",
        "psutil",
        "pytest",
        "pytest-timeout",
        "pytest-xdist",
    ]:
        try:
            importlib.metadata.version(re.split(r"[^\w.-]", requirement)[0])
        except importlib.metadata.PackageNotFoundError:
            yield requirement


def python(packages, *arguments, seconds=None):
    """Return whether it succeeded, and its output. When its time is up it is interrupted, and may still sum up."""
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")]), str(packages)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "COLUMNS": "200"}
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
        for number, limit in ((signal.SIGINT, seconds), (signal.SIGKILL, _GRACE_SECONDS)):
            try:
                process.wait(limit)
            except subprocess.TimeoutExpired:
                process.send_signal(number)
        output.seek(0)
        return process.wait() == 0, output.read().strip()


def check(scratch):
    """Yield each step's title, whether it succeeded, and its output."""
    packages = scratch / "packages"
    has_gpu, survey = python(packages, "-c", _SURVEY)
    yield "A CUDA build of torch, and a GPU", has_gpu, survey
    if not has_gpu:
        return
    if missing := list(missing_packages()):
        yield "Packages", *python(packages, "-m", "pip", "install", "-q", "--target", packages, *missing)
    at_once = max(1, min(usable_cpus() * 3 // 4, int(survey.split()[-2]) // _GIB_FOR_A_TEST))
    tests = [
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--disable-warnings",
        "-n",
        at_once,
        "--maxschedchunk=1",
        "tests/execution/test_gpu.py",
    ]
    passed, output = python(packages, *tests, seconds=_TEST_SECONDS)
    print(output)
    yield "Tests", passed, output.rpartition("short test summary info")[2].lstrip("= \n")
    yield "Speed", *python(packages, "-c", _BENCHMARK, scratch, seconds=_BENCHMARK_SECONDS)


def main():
    print("Checking the GPU, which takes up to 8 minutes.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        steps = list(check(Path(scratch)))
    report = "\n".join(f"{title}: {'ok' if passed else 'FAILED'}\n{output}\n" for title, passed, output in steps)
    REPORT.write_text(report)
    print(f"{report}\nThis report is in {REPORT}.")
    return not all(passed for _, passed, _ in steps)


if __name__ == "__main__":
    sys.exit(main())
