"""Runs the GPU tests and the GPU benchmark with the Python and the torch that are already installed.

python -m tools.gpu_check

Any other package that is missing goes into a temporary folder. Without a network, point pip at a folder of wheels:
PIP_NO_INDEX=1 PIP_FIND_LINKS=wheels make gpu-check
"""

import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]

_SURVEY = (
    "import torch; n = torch.cuda.device_count(); print('torch', torch.__version__, 'sees', n, 'GPUs'); exit(not n)"
)
_BENCHMARK = "import pathlib, sys, benchmarks.gpu; benchmarks.gpu.run(pathlib.Path(sys.argv[1]), repeats=2)"


def missing_packages():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for requirement in [*needed, "hypothesis", "psutil", "pytest", "pytest-timeout"]:
        try:
            importlib.metadata.version(re.split(r"[^\w.-]", requirement)[0])
        except importlib.metadata.PackageNotFoundError:
            yield requirement


def main():
    with tempfile.TemporaryDirectory() as scratch:
        packages = Path(scratch, "packages")
        paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")]), str(packages)]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}

        def python(*arguments):
            return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, env=environment).returncode

        if python("-c", _SURVEY):
            return "Not run: this needs a CUDA build of torch and a GPU."
        if (missing := list(missing_packages())) and python(
            "-m", "pip", "install", "-q", "--target", packages, *missing
        ):
            return f"Not run: cannot install {', '.join(missing)}."
        failed = python("-m", "pytest", "--quiet", "-m", "gpu", "tests/execution/test_gpu.py")
        return python("-c", _BENCHMARK, scratch) or failed


if __name__ == "__main__":
    sys.exit(main())
