"""Results as tables of text, which the terminal, the report and notebooks all show."""

from collections.abc import Iterable, Iterator
from html import escape
from typing import NamedTuple

from rich.cells import cell_len

from parallel_trainer.config.keys import format_settings
from parallel_trainer.interface.events import format_metric, format_metrics
from parallel_trainer.interface.results import (
    Candidate,
    Comparison,
    FoldResult,
    MetricValues,
    RunResult,
    Side,
    TrialResult,
)
from parallel_trainer.support.text import counted, listing, plain_text

_MOST_PRUNED = 10


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


Block = Table | str


def as_html(blocks: Iterable[Block]) -> str:
    """For a notebook, which would typeset text between dollar signs unless it is told not to."""

    def row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align: left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    def piece(block: Block) -> str:
        if isinstance(block, str):
            return "<p>" + "<br>".join(map(escape, block.splitlines())) + "</p>"
        body = "".join(row(cells, "td") for cells in block.rows)
        caption = f"<caption>{escape(block.title)}</caption>" if block.title else ""
        return f"<table>{caption}<thead>{row(block.header, 'th')}</thead><tbody>{body}</tbody></table>"

    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(piece, blocks))}</div>'


def fold_table(result: RunResult, trial: TrialResult) -> Table:
    """Return a row for each of a trial's folds, and one for their mean and spread."""
    folds = [fold for fold in result.folds if fold.trial == trial.trial]
    names, test_names = (list(trial.mean), list(dict.fromkeys(name for f in folds for name in f.test_metrics or {})))

    def row(fold: FoldResult) -> list[str]:
        if fold.status != "finished":
            return [fold.label, state_of(fold), *[""] * len(names + test_names), ""]
        epoch = (
            f"{fold.reported_epoch} of {fold.epochs}" if fold.reported_epoch != fold.epochs else str(fold.epochs or "")
        )
        values = [*_cells(names, fold.metrics), *_cells(test_names, fold.test_metrics)]
        return [fold.label, epoch, *values, (fold.fingerprint or "")[:12]]

    rows = list(map(row, folds))
    if len(folds) > 1:
        means = [*_cells(names, trial.mean, trial.std), *_cells(test_names, trial.test_mean, trial.test_std)]
        rows.append(["mean", "", *means, ""])
    title = f"Trial {trial.trial}: {format_settings(trial.settings)}" if trial.settings else ""
    return Table(title, ["fold", "epoch", *names, *(f"test {name}" for name in test_names), "fingerprint"], rows)


def state_of(fold: FoldResult) -> str:
    if fold.status == "pruned":
        return f"pruned after {fold.epochs}"
    if fold.status == "unfinished" and fold.activity == "running":
        return f"running epoch {fold.epochs + 1}"
    if fold.status == "unfinished" and fold.activity:
        return f"{fold.activity} after epoch {fold.epochs}" if fold.epochs else f"{fold.activity} before epoch 1 ended"
    return fold.status


def run_blocks(result: RunResult) -> list[Block]:
    """Return the ranking, if there is one, and the folds of the leading trial."""
    if result.mean or all(fold.fold == "all" for fold in result.folds):  # which are one model, and no rivals
        return [*(fold_table(result, trial) for trial in result.trials), _facts(result)]
    blocks: list[Block] = [ranking_table(result, _MOST_PRUNED)] if len(result.trials) > 1 else []
    unlisted = sum(bool(candidate.pruned_at) for candidate in result.ranking) - _MOST_PRUNED
    if unlisted > 0:
        blocks.append(f"{unlisted} more were pruned. `report` lists them all.")
    leader = result.ranking[0].trials[0] if result.ranking else result.trials[0].trial
    blocks.append(fold_table(result, next(trial for trial in result.trials if trial.trial == leader)))
    return [*blocks, _facts(result)]


def _facts(result: RunResult) -> str:
    facts = [*remarks(result), f"Run folder:  {result.run}"]
    if result.fingerprint:
        facts.append(f"Fingerprint: {result.fingerprint}")
    return "\n".join(facts)


def comparison_blocks(comparison: Comparison) -> list[Block]:
    rows = [
        [
            letter,
            f"{side.run} {format_settings(side.settings)}".strip(),
            _side_score(side),
            "" if side.nested or not side.trials or "ensemble" in side.settings.values() else str(len(side.trials)),
            "" if side.seed_std is None else format_metric(side.seed_std),
        ]
        for letter, side in (("A", comparison.a), ("B", comparison.b))
    ]
    lines = [f"B − A over {counted(comparison.folds, 'fold')}: {comparison.difference:+.4g}"]
    if comparison.interval:
        low, high = comparison.interval
        lines.append(
            f"95% interval {low:+.4g} to {high:+.4g}; corrected t = {comparison.t:.2f}, p = {comparison.p:.3g}"
        )
    table = Table("", ["", "run", comparison.metric, "seeds", "± over seeds"], rows)
    return [table, "\n".join([*lines, comparison.verdict, *comparison.cautions])]


def _side_score(side: Side) -> str:
    text = format_metric(side.mean)
    if side.nested:
        text += " (nested)"
    if side.optimistic:
        text += " (optimistic)"
    return text


def ranking_table(result: RunResult, most_pruned: int | None = None) -> Table:
    pruned = [candidate.trials for candidate in result.ranking if candidate.pruned_at]
    unlisted = pruned[most_pruned:] if most_pruned else []
    header = ["rank", "trials", "settings", f"{result.ranking[0].metric} ± over folds"]
    if any(len(candidate.trials) > 1 for candidate in result.ranking):
        header.append("± over seeds")

    def row(own: Candidate) -> list[str]:
        trials = [", ".join(map(str, own.trials)), format_settings(own.settings)]
        if own.pruned_at:
            return ["pruned", *trials, f"{format_metric(own.pruned_score)} after epoch {own.pruned_at}", ""]
        return [str(own.rank or "none"), *trials, format_metric(own.mean, own.std), format_metric(own.seed_std)]

    return Table("Ranking", header, [row(own)[: len(header)] for own in result.ranking if own.trials not in unlisted])


def remarks(result: RunResult) -> Iterator[str]:
    """Yield what a reader must know beside the tables."""
    yield from (f"Warning: {warning}" for warning in result.warnings)
    folds = result.folds + result.nested_folds
    if failed := [f"trial {fold.trial} fold {fold.label}" for fold in folds if fold.status == "failed"]:
        yield f"Failed: {', '.join(failed)}. A trial with a failed fold has no mean and no rank."
    if any(fold.optimistic and fold.metrics for fold in result.folds):
        yield "These scores are optimistic: the held-out fold chose the epoch. Remove split.inner: 0 to avoid that."
    if pooled := dict.fromkeys(name for trial in result.trials for name in trial.pooled):
        yield f"Some folds cannot define {listing(pooled)}, so in place of the mean is the value on all held-out rows."
    if result.mean and result.mean.metrics:
        yield f"With each fold's seeds as one model, the held-out rows give: {format_metrics(result.mean.metrics)}"
    if result.mean and result.mean.test_metrics:
        scores = format_metrics(result.mean.test_metrics)
        yield f"The mean of the {result.mean.models} models, as in predict, has on the test rows: {scores}"
    if result.nested:
        score = format_metric(result.nested.mean, result.nested.std)
        yield f"Nested cross-validation gives the search an unbiased {result.nested.metric} of {score}."
        if others := {name: mean for name, mean in result.nested.metrics.items() if name != result.nested.metric}:
            yield f"Its other metrics: {format_metrics(others)}"
    elif result.score and result.score.method == "bootstrap correction":
        metric, value = result.score.metric, format_metric(result.score.value)
        yield f"The search's {metric} is {value}. Report that: the winner's own is flattered by having been picked."
    elif len(result.ranking) > 1 and result.ranking[0].rank and not result.mean:
        yield "The winner's score is optimistic, since these folds chose it. split.nested gives an unbiased one."


def _cells(names: list[str], values: MetricValues | None, spreads: MetricValues | None = None) -> list[str]:
    return [format_metric(values.get(name), (spreads or {}).get(name)) if values else "" for name in names]


def run_text(result: RunResult) -> str:
    return blocks_text(run_blocks(result))


def blocks_text(blocks: Iterable[Block]) -> str:
    return "\n\n".join(block if isinstance(block, str) else _table_text(block) for block in blocks)


def _table_text(table: Table) -> str:
    """Aligned columns that survive a pipe."""
    rows = [[" ".join(plain_text(cell).split()) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]
    return "\n".join([table.title, *lines] if table.title else lines)
