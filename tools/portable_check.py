"""Shows that portable runs have their stored fingerprints on other kernels, threads, versions of torch and CPUs.

python -m tools.portable_check FOLDER [PLATFORM …]      FOLDER is that of tools/other_platforms.sh
"""

import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from parallel_trainer.config import yaml_text
from parallel_trainer.config.keys import with_settings
from parallel_trainer.support.environment import coordinator_environment
from tests.support.lab import BASE, ROOT
from tests.support.portable_cases import MODELS, STORED, arrays

SSE_ALONE = {
    "ATEN_CPU_CAPABILITY": "default",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX,-AVX2,-FMA,-FMA4,-AVX512F",
    "MKL_CBWR": "COMPATIBLE",
    "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "OPENBLAS_CORETYPE": "Nehalem",
}
IDENTIFY = (
    "import platform, torch; print(platform.machine(), torch.__version__, torch.backends.cpu.get_cpu_capability())"
)


class Platform(NamedTuple):
    python: tuple = (sys.executable,)
    variables: dict = {}  # noqa: RUF012
    options: tuple = ()

    def start(self, *arguments, cwd):
        # With its environment in place the program does not start itself again, which would leave the emulator.
        environment = coordinator_environment() | self.variables
        command = [*map(str, self.python), *map(str, arguments)]
        return subprocess.Popen(
            command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    def training(self, name, out, cwd, *more):
        options = "--fold", 1, "--threads", 1, "--json", "--out", out, *self.options, *more
        return self.start(ROOT / "cli.py", "train", f"{name}.yaml", *options, cwd=cwd)


def platforms(folder):
    system, for_arm = folder / "arm-system", f"{folder}/arm-torch/site-packages:{folder}/arm-packages/site-packages"
    return {
        "own": Platform(),
        "sse": Platform(variables=SSE_ALONE),
        "threads": Platform(options=("--set", "train.math_threads=3")),
        **{
            own.name: Platform(variables={"PYTHONPATH": f"{own}/site-packages"})
            for own in sorted(folder.glob("torch-*"))
        },
        "arm": Platform(
            ("qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", system, system / "usr/bin/python3.11"),
            {"PYTHONHOME": str(system / "usr"), "PYTHONPATH": for_arm},
        ),
    }


def printed(process):
    out, errors = process.communicate()
    if process.returncode:
        raise SystemExit(f"{process.args} failed:\n{errors}")
    return out


def fingerprint(process):
    return json.loads(printed(process))["fingerprint"]


def report(what, found, expected):
    print(f"  {what:12} {found[:12]}  {'same' if found == expected else f'DIFFERS from {expected[:12]}'}", flush=True)
    return found == expected


def check(label, platform, scratch):
    print(f"{label}: {printed(platform.start('-c', IDENTIFY, cwd=ROOT)).strip()}")
    rules = json.loads(printed(platform.start("-m", "tests.support.exact_cases", cwd=ROOT)))
    stored = json.loads((ROOT / "tests/stored/exact-rules.json").read_text())
    differing = [name for name in stored if rules[name] != stored[name]]
    print(f"  {len(stored) - len(differing)} of {len(stored)} rules have their stored bits", *differing, sep="; ")
    found = [
        report(name, fingerprint(platform.training(name, f"{label}-{name}", scratch)), STORED[name]) for name in MODELS
    ]
    return all(found) and not differing


def relay(chosen, scratch):
    """Each platform trains a part of one fold and is stopped. The first then ends it."""
    history = scratch / "relay/trial-1/fold-1/history.jsonl"

    def epochs():
        return history.read_text().count("\n") if history.exists() else 0

    print("One fold, stopped on each platform and resumed on the next:")
    for label, platform in chosen.items():
        before, process = (
            epochs(),
            platform.training("ResNet-8", "relay", scratch, "--set", "checkpoint.every_seconds=0"),
        )
        while epochs() == before and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signal.SIGINT)
        errors = process.communicate()[1]
        if process.returncode != 128 + signal.SIGINT or epochs() == before:
            raise SystemExit(f"{label} was not stopped on the way:\n{errors}")
        print(f"  {label} to epoch {epochs()}", flush=True)
    return report("ResNet-8", fingerprint(Platform().training("ResNet-8", "relay", scratch)), STORED["ResNet-8"])


def main(folder, *labels):
    every = platforms(Path(folder).absolute())
    chosen = {label: every[label] for label in labels or every}
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        np.savez(scratch / "data.npz", **arrays())
        for name, settings in MODELS.items():
            (scratch / f"{name}.yaml").write_text(yaml_text.dump(with_settings(BASE, settings)))
        plain = [
            fingerprint(every[label].training("MLP", f"plain-{label}", scratch, "--set", "train.portable=false"))
            for label in ("own", "sse")
        ]
        print(f"Without train.portable, the MLP has {plain[0][:12]} here, and {plain[1][:12]} on SSE alone.")
        passed = [plain[0] != plain[1], *(check(*own, scratch) for own in chosen.items()), relay(chosen, scratch)]
    return 0 if all(passed) else "Failed: portable runs must have the stored bits, and plain runs must differ."


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
