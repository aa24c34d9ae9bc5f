"""The findings of `verify`, `diff` and `replay`, as plain text."""

import textwrap

from parallel_trainer.audit.findings import Cause, Difference, FoldDifference, Replay, Verification
from parallel_trainer.interface.events import name_fold
from parallel_trainer.interface.results import unexpected
from parallel_trainer.interface.tables import Table
from parallel_trainer.support.text import counted, listing
from parallel_trainer.terminal.results import table_text

_MOST_TENSORS = 12


def verification_text(result: Verification) -> str:
    rows = [
        [s.name, (s.fingerprint or "")[:12], f"{s.seconds:.1f}", "failed" if s.error else _verdict(s.agrees)]
        for s in result.scenarios
    ]
    rows[0][-1] = "reference"
    extent = f"all {counted(result.steps, 'step')}" if result.complete else f"the first {result.steps} steps"
    table = Table(f"Fold {result.fold}, {extent}", ["scenario", "fingerprint", "seconds", ""], rows)
    if result.cause is None:
        verdict = "Reproducible: every scenario gave the same bits." + " --full checks the rest." * (
            not result.complete
        )
    else:
        verdict = _cause_text(result.cause)
    return "\n\n".join([table_text(table), *(f"Warning: {warning}" for warning in result.warnings), verdict])


def difference_text(result: Difference) -> str:
    blocks = [f"A: {result.a}\nB: {result.b}"]
    kinds = {"Config": result.config, "Data": result.data, "Code": result.code, "Platform": result.platform}
    blocks.append("\n".join(_changes(title, changes) for title, changes in kinds.items()))
    several = len({fold.trial for fold in result.folds}) > 1
    blocks.append(
        "\n".join(f"{name_fold(f.trial, f.fold, several).capitalize()}: {_parting(f)}" for f in result.folds)
        or "No fold has been trained in both."
    )
    if shown := next((fold for fold in result.folds if fold.tensors), None):
        blocks.append(_tensor_text(shown, name_fold(shown.trial, shown.fold, several)))
    if not any(kinds.values()) and not result.ok:
        blocks.append("The results differ, and nothing in the records says why. Run verify on this experiment.")
    return "\n\n".join(blocks)


def replay_text(result: Replay) -> str:
    rows = [
        [
            str(f.trial),
            f.fold,
            str(f.epochs),
            (f.recorded or "")[:12],
            (f.fingerprint or "")[:12],
            _verdict(not f.differences),
        ]
        for f in result.folds
    ]
    lines = [table_text(Table("", ["trial", "fold", "epochs", "recorded", "replayed", ""], rows)), ""]
    parted = [fold for fold in result.folds if fold.differences]
    lines += [f"Trial {fold.trial} fold {fold.fold} differs in {'; '.join(fold.differences)}." for fold in parted]
    if not parted:
        lines.append("Replayed: every epoch is the recorded one.")
    elif result.platform:
        lines.append(f"The likely cause is the platform: {'; '.join(result.platform)}.")
    else:
        lines.append("The platform and the data are the recorded ones. Unless the folder was edited, run verify.")
    lines += [f"Fingerprint: {result.fingerprint}", *filter(None, [unexpected(result.fingerprint, result.expected)])]
    return "\n".join(lines)


def _verdict(agrees: bool) -> str:
    return "same" if agrees else "DIFFERS"


def _cause_text(cause: Cause) -> str:
    places = [f"{name} {number}" for name in ("round", "epoch", "batch", "shard") if (number := getattr(cause, name))]
    if cause.shard and not cause.batch:
        places.insert(-1, "evaluation")
    where = f", in {', '.join(places)}" * bool(places) + (f" (rows {listing(cause.rows)})" if cause.rows else "")
    return f'Not reproducible. "{cause.scenario}" parts first{where}.\n{cause.finding}.\n{cause.cure}'


def _changes(title: str, changes: list[str]) -> str:
    return "\n".join([f"{title}:", *(textwrap.indent(change, "  ") for change in changes)]) + " same" * (not changes)


def _parting(fold: FoldDifference) -> str:
    if fold.same:
        return "same" if all(fold.fingerprints) else "same in the epochs that both have"
    if fold.first_epoch is None:
        return "the results differ, though the epochs that both have agree"
    return f"they part at epoch {fold.first_epoch}" if fold.first_epoch else "the initial weights differ"


def _tensor_text(fold: FoldDifference, name: str) -> str:
    def format_value(value: float | None) -> str:
        return "" if value is None else f"{value:.3g}"

    largest = sorted(fold.tensors, key=lambda tensor: -(tensor.relative or float("inf")))[:_MOST_TENSORS]
    rows = [
        [t.name, t.note or f"{t.differing:,} of {t.values:,}", format_value(t.largest), format_value(t.relative)]
        for t in largest
    ]
    rest = f" (the {len(rows)} that differ most; --json has all)" * (len(rows) < len(fold.tensors))
    title = f"{counted(fold.tensors, 'tensor')} of {name}{rest}"
    return table_text(Table(title, ["tensor", "values that differ", "largest difference", "relative"], rows))
