"""Results as plain text, in aligned columns that survive a pipe or a narrow window."""

from rich.cells import cell_len

from parallel_trainer.analysis.tables import Table, fold_table, ranking_table, remarks
from parallel_trainer.config.keys import format_settings
from parallel_trainer.interface.events import format_figure
from parallel_trainer.interface.results import Comparison, RunResult
from parallel_trainer.text import counted, plain_text


def run_text(result: RunResult) -> str:
    """Show the ranking, if there is one, and the folds of the leading trial."""
    blocks = [table_text(ranking_table(result))] if len(result.trials) > 1 else []
    leader = result.ranking[0].trials[0] if result.ranking else result.trials[0].trial
    blocks.append(table_text(fold_table(result, next(trial for trial in result.trials if trial.trial == leader))))
    facts = [*remarks(result), f"Run folder:  {result.run}"]
    if result.fingerprint:
        facts.append(f"Fingerprint: {result.fingerprint}")
    return "\n\n".join([*blocks, "\n".join(facts)])


def comparison_text(comparison: Comparison) -> str:
    rows = [
        [
            letter,
            f"{side.run} {format_settings(side.settings)}".strip(),
            format_figure(side.mean),
            str(len(side.trials)),
            "" if side.seed_std is None else format_figure(side.seed_std),
        ]
        for letter, side in (("A", comparison.a), ("B", comparison.b))
    ]
    lines = [table_text(Table("", ["", "run", comparison.metric, "seeds", "± over seeds"], rows)), ""]
    lines.append(f"B − A over {counted(comparison.folds, 'fold')}: {comparison.difference:+.4g}")
    if comparison.interval:
        low, high = comparison.interval
        lines.append(
            f"95% interval {low:+.4g} to {high:+.4g}; corrected t = {comparison.t:.2f}, p = {comparison.p:.3g}"
        )
    return "\n".join([*lines, comparison.verdict, *comparison.cautions])


def table_text(table: Table) -> str:
    rows = [[" ".join(plain_text(cell).split()) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True)).rstrip()
        for row in rows
    ]
    return "\n".join([table.title, *lines] if table.title else lines)
