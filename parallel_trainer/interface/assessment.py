"""What `assess` finds. The fields are those of its `--json`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from parallel_trainer.interface.results import as_json


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% interval. What is undefined is None."""

    value: float | None
    low: float | None = None
    high: float | None = None


Estimates = dict[str, Estimate]


@dataclass(frozen=True)
class HonestScore:
    """The score to report, which no choice among trials has flattered."""

    metric: str
    method: Literal["cross-validation", "nested", "bootstrap correction"]
    value: float | None
    low: float | None
    high: float | None
    trials: int = 1
    """That it was chosen from."""
    plain: float | None = None
    """The winner's score on the folds that chose it."""


@dataclass(frozen=True)
class Baseline:
    verdict: str
    """Whether the network beats it, or why the data does not suit it."""
    metrics: Estimates = field(default_factory=dict)
    metric: str | None = None
    """That the test is of."""
    difference: Estimate | None = None
    """The network minus the baseline, as a mean over the folds, with the corrected test's interval."""
    t: float | None = None
    p: float | None = None


@dataclass(frozen=True)
class Threshold:
    goal: str
    value: float
    """Chosen on all held-out rows: the one that `predict` and `export` take."""
    metrics: Estimates
    """Each fold's rows are decided by a threshold that the other folds chose."""


@dataclass(frozen=True)
class Calibration:
    slope: float | None
    """Of the truth on the log-odds. Below 1, the model is too sure of itself."""
    intercept: float | None
    bins: list[dict[str, float]]
    """For each tenth that has rows: their mean `predicted` probability, the `observed` share, and their `weight`."""


@dataclass(frozen=True)
class Assessment:
    run: Path
    trials: list[int]
    """Whose predictions these are."""
    rows: int
    resampled: Literal["rows", "groups"]
    resamples: int
    score: HonestScore
    metrics: Estimates
    baselines: dict[str, Baseline] = field(default_factory=dict)
    positive: Any = None
    """Of two classes, the one that `sensitivity` and its like are of."""
    classes: dict[str, Estimates] = field(default_factory=dict)
    calibration: Calibration | None = None
    threshold: Threshold | None = None
    subgroups: dict[str, dict[str, Estimates]] = field(default_factory=dict)
    """By column, and then by its value."""
    importance: dict[str, dict[str, float]] = field(default_factory=dict)
    """By column: the `mean` and `std` of how much worse `importance_metric` gets when it is shuffled."""
    importance_metric: str | None = None
    mistakes: list[dict[str, Any]] = field(default_factory=list)
    curves: dict[str, dict[str, dict[str, list[float]]]] = field(default_factory=dict)
    """The `x` and `y` of each chart's lines or points."""
    chosen: str | None = None
    """What the held-out rows chose themselves, which flatters `metrics`: the "settings", the "epoch", or both."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return as_json(self)

    def _repr_html_(self) -> str:
        from parallel_trainer.interface.assessment_tables import assessment_blocks
        from parallel_trainer.interface.tables import as_html

        return as_html(assessment_blocks(self))
