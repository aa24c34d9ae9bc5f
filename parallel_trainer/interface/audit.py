"""What `verify`, `diff` and `replay` return, and the same as sentences and tables.

The fields of these classes are those of `--json`.
"""

import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from parallel_trainer.interface.events import name_fold
from parallel_trainer.interface.results import as_json, unexpected
from parallel_trainer.interface.tables import Block, Table
from parallel_trainer.support.text import counted, listing

Stage = Literal["data", "initial weights", "module", "loss", "gradient", "buffers", "update", "metrics", "failure"]
_MOST_TENSORS = 12


class _Check:
    @property
    def ok(self) -> bool:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {"ok": self.ok, **as_json(self)}


@dataclass(frozen=True)
class Scenario:
    name: str
    agrees: bool
    """With the first scenario, in every round and every metric."""
    fingerprint: str | None
    seconds: float
    error: str | None = None


@dataclass(frozen=True)
class Cause:
    """The first thing that differed. Places count from 1, but for `rows`; they are None where they do not apply."""

    scenario: str
    stage: Stage
    name: str | None
    """Of the module, parameter or config key."""
    finding: str
    cure: str
    epoch: int | None = None
    round: int | None = None
    """Over the whole run. In an evaluation, the last round before it."""
    batch: int | None = None
    shard: int | None = None
    rows: list[int] | None = None


@dataclass(frozen=True)
class Verification(_Check):
    trial: int
    fold: int | Literal["all"]
    steps: int
    complete: bool
    """The fold was trained to its end, so the fingerprints are those that `train` gives."""
    scenarios: list[Scenario]
    cause: Cause | None
    warnings: list[str]

    @property
    def ok(self) -> bool:
        return all(scenario.agrees for scenario in self.scenarios)


@dataclass(frozen=True)
class TensorChange:
    name: str
    values: int | None
    differing: int | None
    largest: float | None
    """The largest absolute difference."""
    relative: float | None
    """The norm of the difference, over the norm of A's tensor."""
    note: str | None = None
    """Why the two cannot be subtracted."""


@dataclass(frozen=True)
class FoldDifference:
    trial: int
    fold: str
    same: bool
    fingerprints: tuple[str | None, str | None]
    first_epoch: int | None
    """Where the histories part: 0 for the initial weights, and None if all epochs that both have agree."""
    tensors: list[TensorChange] = field(default_factory=list)


@dataclass(frozen=True)
class Difference(_Check):
    """Each list has a phrase for each thing that changed from run A to run B."""

    a: Path
    b: Path
    config: list[str]
    data: list[str]
    code: list[str]
    platform: list[str]
    folds: list[FoldDifference]
    """Those that both runs have begun."""

    @property
    def ok(self) -> bool:
        return not (self.config or self.data or self.code or self.platform) and all(fold.same for fold in self.folds)


@dataclass(frozen=True)
class ReplayedFold:
    trial: int
    fold: str
    epochs: int
    recorded: str | None
    fingerprint: str | None
    first_epoch: int | None
    """Where the replay parts from the record: 0 for the initial weights."""
    differences: list[str]


@dataclass(frozen=True)
class Replay(_Check):
    run: Path
    fingerprint: str | None
    """Of the replayed folds together, as `train` or `sweep` gives it."""
    folds: list[ReplayedFold]
    platform: list[str]
    """How this platform differs from the recorded one."""
    expected: str | None = None

    @property
    def ok(self) -> bool:
        as_expected = (self.fingerprint or "").startswith(self.expected or "")
        return as_expected and not any(fold.differences for fold in self.folds)


def verification_blocks(result: Verification) -> list[Block]:
    rows = [
        [s.name, (s.fingerprint or "")[:12], f"{s.seconds:.1f}", "failed" if s.error else _verdict(s.agrees)]
        for s in result.scenarios
    ]
    rows[0][-1] = "reference"
    extent = f"all {counted(result.steps, 'step')}" if result.complete else f"the first {result.steps} steps"
    extent = extent if result.steps else "whole"
    table = Table(f"Fold {result.fold}, {extent}", ["scenario", "fingerprint", "seconds", ""], rows)
    verdict = "Reproducible: every scenario gave the same bits."
    if result.cause is not None:
        verdict = _cause_text(result.cause)
    elif not result.complete:
        verdict += " --full checks the rest."
    return [table, *(f"Warning: {warning}" for warning in result.warnings), verdict]


def difference_blocks(result: Difference) -> list[Block]:
    blocks: list[Block] = [f"A: {result.a}\nB: {result.b}"]
    kinds = {"Config": result.config, "Data": result.data, "Code": result.code, "Platform": result.platform}
    blocks.append("\n".join(_changes(title, changes) for title, changes in kinds.items()))
    several = len({fold.trial for fold in result.folds}) > 1
    blocks.append(
        "\n".join(f"{name_fold(f.trial, f.fold, several).capitalize()}: {_parting(f)}" for f in result.folds)
        or "No fold has been trained in both."
    )
    if shown := next((fold for fold in result.folds if fold.tensors), None):
        blocks.append(_tensor_table(shown, name_fold(shown.trial, shown.fold, several)))
    if not any(kinds.values()) and not result.ok:
        blocks.append("The results differ, and nothing in the records says why. Run verify on this experiment.")
    return blocks


def replay_blocks(result: Replay) -> list[Block]:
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
    parted = [fold for fold in result.folds if fold.differences]
    lines = [f"Trial {fold.trial} fold {fold.fold} differs in {'; '.join(fold.differences)}." for fold in parted]
    if not parted:
        lines.append("Replayed: every epoch is the recorded one.")
    elif result.platform:
        lines.append(f"The likely cause is the platform: {'; '.join(result.platform)}.")
    else:
        lines.append("The platform and the data are the recorded ones. Unless the folder was edited, run verify.")
    lines += [f"Fingerprint: {result.fingerprint}", *filter(None, [unexpected(result.fingerprint, result.expected)])]
    return [Table("", ["trial", "fold", "epochs", "recorded", "replayed", ""], rows), "\n".join(lines)]


def _verdict(agrees: bool) -> str:
    return "same" if agrees else "DIFFERS"


def _cause_text(cause: Cause) -> str:
    places = [f"{name} {number}" for name in ("round", "epoch", "batch", "shard") if (number := getattr(cause, name))]
    if cause.shard and not cause.batch:
        places.insert(-1, "evaluation")
    where = f", in {', '.join(places)}" if places else ""
    if cause.rows:
        where += f" (rows {listing(cause.rows)})"
    return f'Not reproducible. "{cause.scenario}" parts first{where}.\n{cause.finding}.\n{cause.cure}'


def _changes(title: str, changes: list[str]) -> str:
    if not changes:
        return f"{title}: same"
    return "\n".join([f"{title}:", *(textwrap.indent(change, "  ") for change in changes)])


def _parting(fold: FoldDifference) -> str:
    if fold.same:
        return "same" if all(fold.fingerprints) else "same in the epochs that both have"
    if fold.first_epoch is None:
        return "the results differ, though the epochs that both have agree"
    if all(fold.fingerprints) and fold.fingerprints[0] == fold.fingerprints[1] and fold.first_epoch:
        return f"the same weights and outputs, but other logged values in epoch {fold.first_epoch}"
    return f"they part at epoch {fold.first_epoch}" if fold.first_epoch else "the initial weights differ"


def _tensor_table(fold: FoldDifference, name: str) -> Table:
    def format_value(value: float | None) -> str:
        return "" if value is None else f"{value:.3g}"

    largest = sorted(fold.tensors, key=lambda tensor: -(tensor.relative or float("inf")))[:_MOST_TENSORS]
    rows = [
        [t.name, t.note or f"{t.differing:,} of {t.values:,}", format_value(t.largest), format_value(t.relative)]
        for t in largest
    ]
    rest = f" (the {len(rows)} that differ most; --json has all)" if len(rows) < len(fold.tensors) else ""
    title = f"{counted(fold.tensors, 'tensor')} of {name}{rest}"
    return Table(title, ["tensor", "values that differ", "largest difference", "relative"], rows)
