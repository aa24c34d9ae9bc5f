"""Runs each example on one worker, on three, and with a stop and a resume, and checks that the fingerprints agree.

python examples/run.py [NAME …]
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from ruamel.yaml import YAML

HERE = Path(__file__).resolve().parent
EXPORTS = {"text": ["huggingface", "onnx"], "lora": ["huggingface"]}  # each fails unless it agrees with predict
LOAD_ADAPTER = "import transformers as t; t.AutoModelForSequenceClassification.from_pretrained('huggingface/fold-1')"


def train(config: Path, folder: str, out: str, threads: int, *, stop: bool = False) -> dict:
    command = [
        sys.executable,
        HERE.parent / "cli.py",
        "train",
        config,
        "--json",
        "--out",
        out,
        "--threads",
        str(threads),
        "--set",
        f"train.shard_size={YAML().load(config)['train']['batch_size'] // 3}",  # small ones would have one shard
    ]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        while stop and (line := process.stderr.readline()):
            if " epoch 1:" in line:
                process.send_signal(signal.SIGINT)
                break
        answer, messages = process.communicate()
    if process.returncode != (128 + signal.SIGINT if stop else 0):
        raise SystemExit(f"{config.name} ended with status {process.returncode}:\n{messages}")
    return json.loads(answer)


def python(folder: str, *arguments: object) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{arguments} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def sweep(config: Path, folder: str, out: str, threads: int, *, kill_at: str = "") -> tuple[str | None, str]:
    """Return the fingerprint and the messages. The command is killed at the first line that has `kill_at`."""
    command = [sys.executable, HERE.parent / "cli.py", "sweep", config, "--json", "--out", out, f"--threads={threads}"]
    options = {"cwd": folder, "env": os.environ | {"PARALLEL_TRAINER_ALL_WORKERS": "1"}, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as process:
        if kill_at and any(kill_at in line for line in process.stderr):
            process.kill()
            return None, ""
        answer, messages = process.communicate()
    if process.returncode or kill_at:
        raise SystemExit(f"{config.name} ended with status {process.returncode}:\n{messages}")
    return json.loads(answer)["fingerprint"], messages


def check_fit(config: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            sweep(config, folder, "killed", 1, kill_at="  fingerprint ")
        ways = ("one", 1), ("three", 3), ("killed", 2), ("one", 2)
        prints, messages = zip(*(sweep(config, folder, *way) for way in ways), strict=True)
    agree = len(set(prints)) == 1 and "3 of 3 folds already finished" in messages[-1]
    print(
        f"{config.stem}: 1 worker, 3 workers, two kills and a second run {'agree' if agree else 'DIFFER'}", flush=True
    )
    return agree


def check(config: Path) -> bool:
    if "fit" in YAML().load(config):
        return check_fit(config)
    with tempfile.TemporaryDirectory() as folder:
        if config.stem == "lightning":
            print(python(folder, config.with_name("classifier.py")), end="")
        if config.stem == "table":
            python(folder, config.with_suffix(".py"))
            print("table: submission.csv begins", *Path(folder, "submission.csv").read_text().split()[:2])
        train(config, folder, "stopped", 3, stop=True)
        results = [train(config, folder, *way) for way in (("one", 1), ("three", 3), ("stopped", 2))]
        for name in EXPORTS.get(config.stem, ()):
            python(folder, HERE.parent / "cli.py", "export", "one", "--format", name, "--output", name)
            print(f"{config.stem}: exported as {name}")
        if config.stem == "lora":
            python(folder, "-c", LOAD_ADAPTER)
    agree = len({result["fingerprint"] for result in results}) == 1
    figures = ", ".join(f"{name} {value:.3f}" for name, value in results[0]["folds"][0]["metrics"].items())
    print(f"{config.stem}: {figures}; 1 worker, 3 workers and a resume {'agree' if agree else 'DIFFER'}", flush=True)
    return agree


if __name__ == "__main__":
    configs = [path for path in sorted(HERE.glob("*/*.yaml")) if path.stem in sys.argv[1:] or not sys.argv[1:]]
    agreements = [check(config) for config in configs]
    sys.exit(0 if agreements and all(agreements) else 1)
