"""What `predict`, `export` and `compare` return."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class Predictions:
    run: Path
    trial: int
    folds: list[int | Literal["all"]]
    """The folds whose probabilities or values were averaged."""
    output: Path | None
    rows: int
    predictions: Any
    """An array of the user's own labels, of 0 and 1 for each of several labels, or of values.

    For a model that gives a dict, a dict of its mean raw outputs."""
    probabilities: "np.ndarray | None" = None
    classes: "np.ndarray | None" = None
    ids: "np.ndarray | None" = None
    """Each row's `data.id`, where the rows came with one."""

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        output = self.output and str(self.output)
        return {
            "run": str(self.run),
            "trial": self.trial,
            "folds": self.folds,
            "rows": self.rows,
            "output": output,
        }


@dataclass(frozen=True)
class Side:
    """One side of a comparison: the trials of a run that differ only in their seed."""

    run: Path
    trials: list[int]
    settings: dict[str, Any]
    scores: list[float]
    """For each fold, the mean over the seeds."""
    mean: float
    seed_std: float | None
    """The spread of the seeds' means; None for a single seed."""


@dataclass(frozen=True)
class Comparison:
    """B minus A, paired by fold, with Nadeau and Bengio's correction for the overlap of training sets."""

    metric: str
    higher_is_better: bool | None
    folds: list[int]
    a: Side
    b: Side
    difference: float
    interval: tuple[float, float] | None
    """At 95%."""
    t: float | None
    p: float | None
    """Two-sided."""
    verdict: str
    cautions: list[str]
