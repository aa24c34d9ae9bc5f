"""An assessment as sentences and tables, which the terminal, the report, notebooks and files all show."""

from typing import Any, NamedTuple

from parallel_trainer.interface.assessment import Assessment, Estimate, Estimates
from parallel_trainer.interface.tables import Block, Table
from parallel_trainer.support.text import counted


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
    text = f"{score.metric} {_number(score.value)}"
    if score.low is not None:
        text += f" (95% interval {_number(score.low)} to {_number(score.high)})"
    text += f", on {counted(found.rows, 'held-out row')}."
    if score.method == "nested":
        return f"{text} This is the nested score of the search, which chose among {score.trials} trials in each fold."
    if score.method == "bootstrap correction":
        winner = f"the best of {score.trials} trials, which scored {_number(score.plain)}"
        return f"{text} This is corrected for picking {winner}."
    return text


def data_tables(found: Assessment) -> dict[str, DataTable]:
    """Return the tables that have rows, by the names of their files."""
    sides = {"network": found.metrics} | {name: own.metrics for name, own in found.baselines.items() if own.metrics}
    tests = [
        {"baseline": name, "metric": own.metric, "network − baseline": own.difference}
        | ({} if own.p is None else {"p": own.p})
        for name, own in found.baselines.items()
        if own.difference
    ]
    caveat = f"; optimistic, since these folds chose the network's {found.chosen}" * (found.chosen is not None)
    title = "Metrics, with 95% intervals" + f"; the positive class is {found.positive}" * (found.positive is not None)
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
    if own := found.threshold:
        rows = [{"metric": name, "on folds that did not choose it": value} for name, value in own.metrics.items()]
        tables["threshold"] = DataTable(f"A threshold of {own.value:.4g}, for {own.goal}", rows)
    for number, (column, groups) in enumerate(found.subgroups.items(), 1):
        tables[f"subgroups-{number}"] = _by(f"By {column}", f"{column} is", groups)
    title = f"How much worse {found.importance_metric} gets when a column is shuffled"
    tables["importance"] = DataTable(title, [{"column": name, **own} for name, own in found.importance.items()])
    tables["mistakes"] = DataTable("The rows that the model gets most wrong", found.mistakes)
    return {name: table for name, table in tables.items() if table.rows}


def score_table(found: Assessment) -> DataTable:
    """What the terminal and the report say in words, for those who get only files."""
    score = found.score
    row = {"metric": score.metric, "score": Estimate(score.value, score.low, score.high), "method": score.method}
    row |= {"trials": score.trials, "rows": found.rows}
    return DataTable(" ".join(["The score to report, with its 95% interval.", *found.warnings]), [row])


def calibration_sentence(found: Assessment) -> str | None:
    if found.calibration is None or (slope := found.calibration.slope) is None:
        return None
    brier = f", and the Brier score {_number(found.metrics['brier'].value)}" if "brier" in found.metrics else ""
    meaning = "A slope below 1 means too sure, above 1 too timid, and near 0 that the probabilities tell nothing."
    return f"The calibration slope is {slope:.2f}{brier}. {meaning}"


def assessment_blocks(found: Assessment, most_rows: int = 15) -> list[Block]:
    lead = [headline(found), *(own.verdict for own in found.baselines.values())]
    blocks: list[Block] = ["\n".join([*lead, *(f"Warning: {warning}" for warning in found.warnings)])]
    for table in data_tables(found).values():
        blocks.append(table._replace(rows=table.rows[:most_rows]).as_text())
        if (left := len(table.rows) - most_rows) > 0:
            blocks.append(f"{left} more are in --json and --output.")
    return [*blocks, "\n".join(filter(None, [calibration_sentence(found), *found.notes]))]


def _by(title: str, heading: str, groups: dict[str, Estimates]) -> DataTable:
    rows = [{heading: name, **own, "rows": round(own["rows"].value or 0)} for name, own in groups.items()]
    return DataTable(title, rows)


def _cell(value: Any) -> str:
    if isinstance(value, Estimate):
        interval = f" ({_number(value.low)} to {_number(value.high)})" if value.low is not None else ""
        return _number(value.value) + interval
    return _number(value) if isinstance(value, float | None) else str(value)


def _number(value: float | None) -> str:
    if value is None:
        return "undefined"
    if 1e3 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.3f}" if value == 0 or 0.01 <= abs(value) < 10 else f"{value:.{4 if abs(value) > 1 else 2}g}"
