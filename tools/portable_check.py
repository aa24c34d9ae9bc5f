"""Trains natively and on two emulated CPUs: portable mode must give the same bits, and the default mode others.

python -m tools.portable_check      (needs qemu-x86_64, from Debian's qemu-user; takes some minutes)
"""

import functools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from parallel_trainer.config.built_in import LINE_SEARCHES, OPTIMIZERS
from parallel_trainer.support.environment import coordinator_environment, why_not_portable
from tests.support.lab import ROOT, Lab, blobs, part

EMULATOR = "qemu-x86_64"
CPUS = ("native", "Haswell", "EPYC-Rome")

# 104 steps on 128 rows, with preprocessing, a schedule, and a metric that picks the reported epoch.
COMMON = {
    "data.normalize": "standard",
    "model": part("portable:mlp"),
    "train": {"epochs": 13, "batch_size": 16, "shard_size": 8},
    "schedule": {"name": "cosine", "warmup": 0.1},
    "metrics": ["log_loss", "roc_auc"],
    "evaluation": {"monitor": "log_loss", "report": "best"},
}
MODELS = {"model": [part(f"portable:{name}") for name in ("mlp", "cnn", "Lstm", "Transformer")] + ["mlp", "cnn"]}
SWEEPS = {
    "default": ({}, {"model": MODELS["model"][:2]}),  # oneDNN's LSTM crashes the emulator
    "portable": ({"train.portable": True}, MODELS),
    "portable, by optimizer": (
        {"train.portable": True, "schedule": None},
        {"optimizer": [{"name": name, **({"max_iter": 2} if name in LINE_SEARCHES else {})} for name in OPTIMIZERS]},
    ),
    "portable, by precision": (
        {"train.portable": True, "model": part("portable:cnn"), "optimizer.clip_norm": 0.5},
        {"train.precision": ["float32", "float64", "bfloat16"]},
    ),
}


def fingerprints(lab, cpu):
    """Return each trial's settings and fingerprint, having seen that every worker was emulated too."""
    emulator = [] if cpu == "native" else [EMULATOR, "-cpu", cpu]
    arguments = map(str, lab.arguments("sweep", "--folds", 1, "--fresh", threads=2, out=cpu))
    answer, log = lab.path / f"{cpu}.json", lab.path / f"{cpu}.log"
    # With its environment in place the program does not start itself again, which would leave the emulator.
    with answer.open("w") as out, log.open("w") as err:
        command = [*emulator, sys.executable, ROOT / "cli.py", *arguments]
        process = psutil.Popen(command, cwd=lab.path, env=coordinator_environment(), stdout=out, stderr=err)
        programs = {}
        while process.poll() is None:
            time.sleep(0.2)
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                programs |= {member.pid: Path(name).name for member in family if (name := member.exe())}
    if process.returncode:
        raise SystemExit(f"{subprocess.list2cmdline(command)} failed:\n{log.read_text()}")
    ours = [name for name in programs.values() if name == EMULATOR or "python" in name]  # not git or uname
    if emulator and (len(ours) < 4 or set(ours) != {EMULATOR}):
        raise SystemExit(f"The coordinator, the fork server and two workers should be emulated, but ran {ours}.")
    result = json.loads(answer.read_text())
    return {
        label(*trial["settings"].values()): fold["fingerprint"]
        for trial, fold in zip(result["trials"], result["folds"], strict=True)
    }


def label(setting):
    return Path(setting["name"] if isinstance(setting, dict) else setting).name


def main():
    if reason := why_not_portable() or (not shutil.which(EMULATOR) and f"{EMULATOR} is not installed"):
        return f"Not run: {reason}."
    print(f"{'':42}" + "".join(f"{cpu:14}" for cpu in CPUS))
    failed = False
    with tempfile.TemporaryDirectory() as scratch, Lab(Path(scratch)) as lab:
        lab.data(**blobs(192, (1, 6, 6)))
        for name, (settings, grid) in SWEEPS.items():
            lab.config({**COMMON, **settings, "grid": grid})
            with ThreadPoolExecutor() as threads:
                found = list(threads.map(functools.partial(fingerprints, lab), CPUS))
            for trial in found[0]:
                prints = [each[trial] for each in found]
                same = len(set(prints)) == 1
                failed |= same != (name != "default")
                row = "".join(f"{each[:12]:14}" for each in prints)
                print(f"{f'{name}: {trial}':42}{row}{'same' if same else 'differ'}", flush=True)
    return "Failed: portable mode must give the same bits, and the default mode must not." if failed else 0


if __name__ == "__main__":
    sys.exit(main())
