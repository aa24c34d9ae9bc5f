"""The shipped recipes with and without portable mode, on their first fold, over several seeds.

SONAR and REVIEWS name the files of the two recipes that bring no data. Without them, those are left out.
"""

import os
import runpy
import statistics
from pathlib import Path

import numpy as np
import torch

from benchmarks.measuring import CLI, ROOT, print_table, python

_RECIPES = {  # the metric, and the number of seeds
    "toolbox": ("loss", 8),
    "regimes": ("loss", 8),
    "chunks": ("loss", 8),
    "pose": ("mpjpe", 8),
    "video": ("loss", 8),
    "sonar/sonar": ("loss", 8),
    "reviews/cnn_rand": ("accuracy", 3),
}


def _data_settings(scratch: Path) -> dict[str, list[str] | None]:
    """Torch draws other numbers in portable mode, so the data that `regimes` generates is saved for both."""
    torch.manual_seed(0)
    pairs = runpy.run_path(str(ROOT / "configs/recipes/embeddings.py"))["Generated"]()
    np.savez(path := scratch / "pairs.npz", x=pairs.inputs, e=pairs.embeddings, y=pairs.outcomes)
    sonar, reviews = (own and Path(own).absolute() for own in map(os.environ.get, ("SONAR", "REVIEWS")))
    return {
        "regimes": [f"data={{path: {path}, inputs: x, targets: {{embeddings: e, outcomes: y}}}}"],
        "sonar/sonar": [f"data.path={sonar}", "grid.model.args.hidden=[12]"] if sonar else None,
        "reviews/cnn_rand": [f"data.path={reviews}", "train.epochs=3"] if reviews else None,
    }


def _scores(name: str, settings: list[str], scratch: Path) -> str:
    metric, seeds = _RECIPES[name]
    words = [word for own in (*settings, f"grid.seed={list(range(seeds))}") for word in ("--set", own)]
    result = python(CLI, "sweep", ROOT / f"configs/{name}.yaml", "--folds", 1, "--json", *words, cwd=scratch)[0]
    scores = [fold["metrics"][metric] for fold in result["folds"]]
    return f"{statistics.fmean(scores):.3f} ± {statistics.stdev(scores):.3f}"


def run(scratch: Path, repeats: int) -> None:
    """The scores do not vary, so each runs once."""
    of_data = _data_settings(scratch)
    rows = (
        [name, *row, *(_scores(name, [*settings, f"train.portable={own}"], scratch) for own in ("false", "true"))]
        for name, row in _RECIPES.items()
        if (settings := of_data.get(name, [])) is not None
    )
    print_table(["Recipe", "Held-out", "Seeds", "Default", "Portable"], rows)
