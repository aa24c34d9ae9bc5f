"""What the commands return. Their fields are those of the `--json` output."""

import hashlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict

from parallel_trainer.support.text import fold_name

if TYPE_CHECKING:
    import numpy as np
    import pandas

MetricValues = dict[str, float | None]
"""Losses and metrics by name. An undefined value is None."""


Status = Literal["finished", "failed", "unfinished", "pruned"]


class HistoryLine(TypedDict):
    """An epoch's line of history.jsonl."""

    epoch: int
    regime: int
    steps: int
    lr: float | None  # None for a `fit`
    train: MetricValues
    validation: MetricValues | None
    best: bool
    fingerprint: str
    seconds: dict[str, float]
    absent: NotRequired[list[str]]  # metrics that the run which trained this epoch did not have


StepLine = dict[str, Any]
"""A line of steps.jsonl: `step` and `epoch`, and that batch's values."""


@dataclass(frozen=True)
class FoldResult:
    trial: int
    fold: int | Literal["all"]
    status: Status
    epochs: int = 0
    """The last epoch that was trained."""
    fingerprint: str | None = None
    """Of a pruned fold, that of its last epoch."""
    metrics: MetricValues | None = None
    """On the held-out rows."""
    test_metrics: MetricValues | None = None
    weights: Path | None = None
    predictions: Path | None = None
    reported_epoch: int | None = None
    """The epoch whose model the metrics and files are of."""
    best_epoch: int | None = None
    stopped_early: bool = False
    optimistic: bool = False
    """The held-out rows chose the epoch, so `metrics` flatter the model. Only `split.inner: 0` lets them."""
    lacks_a_class: bool = False
    """Its held-out rows do, so metrics such as f1 are summed up on the rows of all folds at once."""
    initial_fingerprint: str | None = None
    nested_fold: int | None = None
    error: str | None = None
    reused_from: str | None = None
    """The run folder that trained this fold, or its first epochs, if that is another."""
    activity: Literal["running", "waiting", "stopped"] | None = None
    """Of an unfinished fold, as `inspect` finds it. It is waiting while a command trains other folds of the run."""
    member: int | None = None
    """Only a member of a bag has a number."""

    @property
    def label(self) -> str:
        return fold_name(self.fold, self.nested_fold, self.member)


@dataclass(frozen=True)
class TrialResult:
    """Means and standard deviations (ddof 1) over folds. They are None unless every fold finished."""

    trial: int
    settings: dict[str, Any]
    mean: MetricValues
    std: MetricValues
    test_mean: MetricValues | None = None
    test_std: MetricValues | None = None
    status: Status = "finished"
    pooled: list[str] = field(default_factory=list)
    """Metrics that some fold cannot define. In place of their mean is their value on all held-out rows at once."""


@dataclass(frozen=True)
class Candidate:
    """Trials that differ only in their seed, pooled: each fold's score is first averaged over the seeds."""

    rank: int | None
    trials: list[int]
    settings: dict[str, Any]
    metric: str
    mean: float | None
    std: float | None
    """Over folds."""
    seed_std: float | None
    """Of the trials' means."""
    pruned_at: int | None = None
    """The epoch of the rung that it did not pass."""
    pruned_score: float | None = None
    """The mean that it was ranked by there."""


@dataclass(frozen=True)
class NestedScore:
    """Each fold's score for the candidate that its nested folds chose: an unbiased score for the search."""

    metric: str
    mean: float | None
    std: float | None
    folds: list[dict[str, Any]]
    metrics: MetricValues = field(default_factory=dict)
    """The mean of every metric."""
    predictions: Path | None = None
    """Each row's prediction from the trial that its fold chose."""


@dataclass(frozen=True)
class SearchScore:
    """What the winner of a search should score on new rows. It is `optimistic` if nothing could correct it."""

    metric: str
    method: Literal["nested", "bootstrap correction", "optimistic"]
    value: float
    trials: int
    """That it was chosen from."""
    plain: float | None = None
    """The winner's score on the rows that chose it."""


@dataclass(frozen=True)
class MeanScores:
    """Of the mean of several models, which is what `predict` and `export` give."""

    models: int
    metrics: MetricValues | None
    """On the held-out rows, where each fold has several seeds: the mean over the folds."""
    test_metrics: MetricValues | None


@dataclass(frozen=True)
class RunResult:
    run: Path
    folds: list[FoldResult]
    trials: list[TrialResult]
    ranking: list[Candidate] = field(default_factory=list)
    nested: NestedScore | None = None
    nested_folds: list[FoldResult] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """About the results: all that are kept with the run."""
    score: SearchScore | None = None
    """Of a search: the one to report."""
    mean: MeanScores | None = None
    """From `test`."""

    @property
    def ok(self) -> bool:
        """Whether every fold finished, or was pruned."""
        return all(fold.status in ("finished", "pruned") for fold in self.folds + self.nested_folds)

    @property
    def fingerprint(self) -> str | None:
        """A single fold's own fingerprint; for several, the SHA-256 of theirs, one to a line."""
        prints = [fold.fingerprint for fold in self.folds + self.nested_folds]
        if len(prints) == 1:
            return prints[0]
        return hashlib.sha256("".join(f"{p}\n" for p in prints).encode()).hexdigest() if all(prints) else None

    def table(self) -> "pandas.DataFrame":
        """Return a row for each fold, with its trial's settings and its metrics."""
        import pandas

        settings = {trial.trial: trial.settings for trial in self.trials}
        return pandas.DataFrame(
            {
                "trial": fold.trial,
                "fold": fold.fold,
                **settings[fold.trial],
                "status": fold.status,
                "epochs": fold.epochs,
                **(fold.metrics or {}),
                **{f"test_{name}": value for name, value in (fold.test_metrics or {}).items()},
                "fingerprint": fold.fingerprint,
            }
            for fold in self.folds
        )

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {**as_json(self), "fingerprint": self.fingerprint}

    def _repr_html_(self) -> str | None:
        from parallel_trainer.interface.tables import as_html, run_blocks

        return as_html(run_blocks(self)) if self.trials else None


def unexpected(fingerprint: str | None, expected: str | None) -> str | None:
    """Return a complaint if a fingerprint does not begin as `--expect` says."""
    if (fingerprint or "").startswith(expected or ""):
        return None
    return f"Expected the fingerprint {expected}, but got {fingerprint or 'none'}. `diff` shows where two runs part."


def as_json(result: Any) -> dict[str, Any]:
    """Return a dataclass as plain data, with paths as text."""
    return asdict(result, dict_factory=lambda items: {k: str(v) if isinstance(v, Path) else v for k, v in items})


@dataclass(frozen=True)
class Predictions:
    run: Path
    trial: int
    """The first of `trials`."""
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
    warnings: list[str] = field(default_factory=list)
    trials: dict[int, float] = field(default_factory=dict)
    """Those that were averaged, each with its weight."""
    low: "np.ndarray | None" = None
    high: "np.ndarray | None" = None
    sets: "np.ndarray | None" = None
    """With `coverage`: for each of `classes`, whether it is in the row's set. Values have `low` and `high`."""

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        output = self.output and str(self.output)
        return {
            "run": str(self.run),
            "trial": self.trial,
            "trials": self.trials,
            "folds": self.folds,
            "rows": self.rows,
            "output": output,
            "warnings": self.warnings,
        }


@dataclass(frozen=True)
class Side:
    """One side of a comparison: the trials of a run that differ only in their seed; or a table, with no trials."""

    run: Path
    trials: list[int]
    settings: dict[str, Any]
    scores: list[float]
    """For each fold, the mean over the seeds."""
    mean: float
    seed_std: float | None
    """The spread of the seeds' means; None for a single seed."""
    nested: bool = False
    """Each fold's score is that of the trial which its nested folds chose."""
    optimistic: bool = False
    """It is the winner of a search, which these same folds chose."""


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

    def _repr_html_(self) -> str:
        from parallel_trainer.interface.tables import as_html, comparison_blocks

        return as_html(comparison_blocks(self))
