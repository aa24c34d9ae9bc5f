"""python -m benchmarks [SUITE …] [--repeats N]"""

import argparse
import compileall
import importlib
import tempfile
from pathlib import Path

from benchmarks.measuring import ROOT
from parallel_trainer.storage.run.provenance import current_platform
from parallel_trainer.support.machine import usable_cpus

SUITES = (
    "throughput",
    "shards",
    "sweeps",
    "search",
    "own_fit",
    "scaling",
    "memory",
    "methods",
    "assess",
    "uncertainty",
    "tables",
    "table_growth",
    "growth",
    "built_in",
    "ranks",
    "portable",
    "portable_scores",
    "data_cache",
    "large_data",
    "release",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Runs ours and the peers in turn.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"Any of {', '.join(SUITES)}. Default: all.")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")
    compileall.compile_dir(ROOT / "parallel_trainer", quiet=2)  # as pip does for the peers
    platform = current_platform()
    print(f"{platform['cpu']}, {usable_cpus()} cores, torch {platform['torch']}; medians of {arguments.repeats}")
    for name in arguments.suites or SUITES:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"\n## {name}\n", flush=True)
            importlib.import_module(f"benchmarks.{name}").run(Path(scratch), arguments.repeats)


main()
