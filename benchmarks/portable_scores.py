"""The shipped recipes in portable mode, beside the default arithmetic with several seeds, on their first fold."""

import statistics
from pathlib import Path

from benchmarks.measuring import CLI, ROOT, print_table, python

_RECIPES = {"toolbox": "loss", "regimes": "loss", "chunks": "loss", "pose": "mpjpe", "video": "loss"}
_SEEDS = 5


def _scores(name: str, scratch: Path, *, portable: bool, seeds: int) -> list[float]:
    settings = f"grid.seed={list(range(seeds))}", f"train.portable={str(portable).lower()}"
    words = [word for own in settings for word in ("--set", own)]
    result = python(CLI, "sweep", ROOT / f"configs/{name}.yaml", "--folds", 1, "--json", *words, cwd=scratch)[0]
    return [fold["metrics"][_RECIPES[name]] for fold in result["folds"]]


def run(scratch: Path, repeats: int) -> None:
    """The scores do not vary, so each runs once."""
    rows = []
    for name, metric in _RECIPES.items():
        default = _scores(name, scratch, portable=False, seeds=_SEEDS)
        portable = statistics.fmean(_scores(name, scratch, portable=True, seeds=2))
        rows.append([name, metric, f"{min(default):.4f} to {max(default):.4f}", f"{portable:.4f}"])
    print_table(["Recipe", "Held-out", f"Default, {_SEEDS} seeds", "Portable, mean of 2"], rows)
