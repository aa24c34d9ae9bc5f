"""What `assess` finds, and the same as sentences and tables, for the terminal, the report, notebooks and files.

The fields of these classes are those of `--json`.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from parallel_trainer.interface.events import format_metric
from parallel_trainer.interface.results import as_json
from parallel_trainer.interface.tables import Block, Table, as_html
from parallel_trainer.support.text import counted


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. What is undefined is None."""

    value: float | None
    low: float | None = None
    high: float | None = None


Estimates = dict[str, Estimate]

Line = dict[str, list[float]]
"""The `x` and `y` of a line in a chart."""

Lines = dict[str, Line]


@dataclass(frozen=True)
class HonestScore:
    """The score to report, which no choice among trials has flattered."""

    metric: str
    method: Literal["cross-validation", "nested", "bootstrap correction", "ensemble"]
    value: float | None
    low: float | None
    high: float | None
    trials: int = 1
    """That it was chosen from."""
    plain: float | None = None
    """The winner's score on the folds that chose it."""


@dataclass(frozen=True)
class Calibration:
    slope: float | None
    """Of the truth on the log-odds. Below 1, the model is too sure of itself."""
    intercept: float | None
    bins: list[dict[str, float]]
    """For each tenth that has rows: their mean `predicted` probability, the `observed` share, and their `weight`."""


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
    per_group: Estimates = field(default_factory=dict)
    roc: Line | None = None
    calibration: Calibration | None = None


@dataclass(frozen=True)
class Threshold:
    goal: str
    value: float
    """Chosen on all held-out rows: the one that `predict` and `export` take."""
    metrics: Estimates
    """Each fold's rows are decided by a threshold that the other folds chose."""


@dataclass(frozen=True)
class Calibrated:
    """Each fold's probabilities are corrected as the other folds say."""

    before: Estimates
    metrics: Estimates
    calibration: Calibration


@dataclass(frozen=True)
class Coverage:
    """Each fold's intervals or sets are those that the other folds give."""

    goal: float
    covered: Estimate
    size: Estimate
    """The mean width of an interval, or number of classes in a set."""
    by_target: dict[str, Estimates] = field(default_factory=dict)
    """Of several targets, each one's `covered` and `size`."""


@dataclass(frozen=True)
class PermutationTest:
    metric: str
    value: float
    p: float
    shuffled: list[float | None]
    """The score with each shuffle of the targets."""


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
    curves: dict[str, Lines] = field(default_factory=dict)
    chosen: str | None = None
    """What the held-out rows chose themselves, which flatters `metrics`: the "settings", the "epoch", or both."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    noun: str = "network"
    """What the tables call that which is assessed."""
    description: str | None = None
    """What is predicted, from which data, and by which model."""
    roc: Line | None = None
    """Of the positive class, or of all classes together."""
    calibrated: Calibrated | None = None
    coverage: Coverage | None = None
    per_group: Estimates = field(default_factory=dict)
    """The metrics of `groups`."""
    groups: list[dict[str, Any]] = field(default_factory=list)
    """Each group's one prediction."""
    permutation_test: PermutationTest | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return as_json(self)

    def _repr_html_(self) -> str:
        return as_html(assessment_blocks(self))


class DataTable(NamedTuple):
    """Its cells are still numbers, estimates or text."""

    title: str
    rows: list[dict[str, Any]]

    @property
    def header(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    def as_text(self) -> Table:
        return Table(self.title, self.header, [[_cell(row.get(n, "")) for n in self.header] for row in self.rows])


def headline(found: Assessment) -> str:
    score = found.score
    text = f"{score.metric} {format_metric(score.value)}"
    if score.low is not None:
        text += f" (95% interval {format_metric(score.low)} to {format_metric(score.high)})"
    text += f", on {counted(found.rows, 'held-out row')}."
    if score.method == "nested":
        return f"{text} This is the nested score of the search, which chose among {score.trials} trials in each fold."
    if score.method == "ensemble":
        trials = counted(score.trials, "trial")
        return f"{text} This is the score of an ensemble from {trials}, on folds that did not choose it."
    if score.method == "bootstrap correction":
        winner = f"the best of {score.trials} trials, which scored {format_metric(score.plain)}"
        return f"{text} This is corrected for picking {winner}."
    return text


def permutation_sentence(found: Assessment) -> str | None:
    if (test := found.permutation_test) is None:
        return None
    count, known = len(test.shuffled), [own for own in test.shuffled if own is not None]
    chance = f", and {test.metric} was {format_metric(sum(known) / len(known))} on average" if known else ""
    return (
        f"Of {counted(count, 'run')} on shuffled targets, {round(test.p * (count + 1)) - 1} scored as well{chance}: "
        f"p = {test.p:.2g}."
    )


def data_tables(found: Assessment) -> dict[str, DataTable]:
    """Return the tables that have rows, by the names of their files."""
    sides = {found.noun: found.metrics} | {name: own.metrics for name, own in found.baselines.items() if own.metrics}
    tests = [
        {"baseline": name, "metric": own.metric, f"{found.noun} − baseline": own.difference}
        | ({} if own.p is None else {"p": own.p})
        for name, own in found.baselines.items()
        if own.difference
    ]
    caveat = f"; optimistic, since these folds chose the {found.noun}'s {found.chosen}" if found.chosen else ""
    title = "Metrics, with 95% intervals"
    if found.positive is not None:
        title += f"; the positive class is {found.positive}"
    is_tested = any(own.p is not None for own in found.baselines.values())
    test = "Corrected tests of the means over the folds" if is_tested else "Differences from the baselines"
    tables = {
        "metrics": DataTable(
            title + caveat,
            [{"metric": name, **{k: own.get(name, "") for k, own in sides.items()}} for name in found.metrics],
        ),
        "baselines": DataTable(test + caveat, tests),
        "classes": _by("By class", "class", found.classes),
    }
    if found.per_group:
        pooled = {found.noun: found.per_group} | {
            n: own.per_group for n, own in found.baselines.items() if own.per_group
        }
        rows = [{"metric": name, **{k: own.get(name, "") for k, own in pooled.items()}} for name in found.per_group]
        tables["per-group"] = DataTable(
            f"With one prediction for each of {counted(found.groups, 'group')}{caveat}", rows
        )
        tables["groups"] = DataTable("Each group's prediction", found.groups)
    if calibrated := found.calibrated:
        rows = [
            {"metric": name, "before": calibrated.before[name], "after": own}
            for name, own in calibrated.metrics.items()
        ]
        tables["calibrated"] = DataTable("Calibration, on folds that did not fit it", rows)
    if coverage := found.coverage:
        kind, size = ("sets", "classes in a set") if found.classes else ("intervals", "width")
        goal_row: dict[str, Any] = {"goal": coverage.goal, "covered": coverage.covered, size: coverage.size}
        rows = [
            {"target": name, **goal_row, "covered": own["covered"], size: own["size"]}
            for name, own in coverage.by_target.items()
        ]
        tables["coverage"] = DataTable(f"Conformal {kind}, on folds that did not fit them", rows or [goal_row])
    if found.threshold:
        goal, value, metrics = found.threshold.goal, found.threshold.value, found.threshold.metrics
        rows = [{"metric": name, "on folds that did not choose it": own} for name, own in metrics.items()]
        tables["threshold"] = DataTable(f"A threshold of {format_metric(value)}, for {goal}", rows)
    for number, (column, groups) in enumerate(found.subgroups.items(), 1):
        tables[f"subgroups-{number}"] = _by(f"By {column}", f"{column} is", groups)
    title = f"How much worse {found.importance_metric} gets when a column is shuffled"
    tables["importance"] = DataTable(title, [{"column": name, **own} for name, own in found.importance.items()])
    mistakes = [own | ({"inputs": _inputs(own["inputs"])} if "inputs" in own else {}) for own in found.mistakes]
    tables["mistakes"] = DataTable("The rows that the model gets most wrong", mistakes)
    return {name: table for name, table in tables.items() if table.rows}


def _inputs(cells: dict[str, str]) -> str:
    return "; ".join(f"{name}: {cell or '(missing)'}" for name, cell in cells.items())


def score_table(found: Assessment) -> DataTable:
    """What the terminal and the report say in words, for those who get only files."""
    score = found.score
    row = {"metric": score.metric, "score": Estimate(score.value, score.low, score.high), "method": score.method}
    row |= {"trials": score.trials, "rows": found.rows}
    return DataTable(" ".join(["The score to report, with its 95% interval.", *found.warnings]), [row])


def calibration_sentence(found: Assessment) -> str | None:
    if found.calibration is None or not found.calibration.bins:
        return None
    slope, (predicted, observed) = found.calibration.slope, _averages(found.calibration)
    on_average = f"The predicted probability is {predicted} on average, and the observed share {observed}."
    if found.calibrated:
        on_average += " Once calibrated, they are {} and {}.".format(*_averages(found.calibrated.calibration))
    if slope is None:
        return on_average
    brier = f", and the Brier score {format_metric(found.metrics['brier'].value)}" if "brier" in found.metrics else ""
    meaning = "A slope below 1 means too sure, above 1 too timid, and near 0 that the probabilities tell nothing."
    return f"{on_average} The calibration slope is {format_metric(slope)}{brier}. {meaning}"


def _averages(calibration: Calibration) -> list[str]:
    total = sum(own["weight"] for own in calibration.bins)
    sides = "predicted", "observed"
    return [format_metric(sum(own[side] * own["weight"] for own in calibration.bins) / total) for side in sides]


def assessment_blocks(found: Assessment, most_rows: int = 15) -> list[Block]:
    lead = [
        headline(found),
        *filter(None, [permutation_sentence(found)]),
        *(own.verdict for own in found.baselines.values()),
    ]
    blocks: list[Block] = ["\n".join([*lead, *(f"Warning: {warning}" for warning in found.warnings)])]
    for table in data_tables(found).values():
        blocks.append(table._replace(rows=table.rows[:most_rows]).as_text())
        if len(table.rows) > most_rows:
            blocks.append(f"{len(table.rows) - most_rows} more are in --json and --output.")
    return [*blocks, "\n".join(filter(None, [calibration_sentence(found), *found.notes]))]


def _by(title: str, heading: str, groups: dict[str, Estimates]) -> DataTable:
    rows = [{heading: name, **own, "rows": round(own["rows"].value or 0)} for name, own in groups.items()]
    return DataTable(title, rows)


def _cell(value: object) -> str:
    if isinstance(value, Estimate):
        interval = f" ({format_metric(value.low)} to {format_metric(value.high)})" if value.low is not None else ""
        return format_metric(value.value) + interval
    return format_metric(value) if isinstance(value, float | None) else str(value)
