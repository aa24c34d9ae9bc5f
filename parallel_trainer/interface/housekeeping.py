"""What `runs` and `clean` return. Their fields are those of the `--json` output."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from parallel_trainer.config.keys import format_settings
from parallel_trainer.interface.events import format_metric
from parallel_trainer.interface.results import as_json
from parallel_trainer.interface.tables import Block, Table, as_html
from parallel_trainer.support.text import counted

State = Literal["running", "stopped", "failed", "partial", "finished", "unreadable"]

_MARKS = {"nested": " (nested)", "bootstrap correction": " (corrected)", "optimistic": " (optimistic)"}


@dataclass(frozen=True)
class ListedRun:
    run: Path
    state: State
    """A run is `partial` if the folds that were asked for are finished, and there are more."""
    bytes: int
    created: str | None = None
    folds_ended: int = 0
    folds: int = 0
    metric: str | None = None
    best_score: float | None = None
    """Of a search, the nested or the corrected one."""
    best_trial: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Those in which the listed runs differ. Data and code go by the first digits of a digest."""
    error: str | None = None
    method: str | None = None
    """By which `best_score` was taken."""


@dataclass(frozen=True)
class RunList:
    folder: Path
    runs: list[ListedRun]
    """The oldest first."""

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return as_json(self)

    def _repr_html_(self) -> str:
        return as_html(run_list_blocks(self))


@dataclass(frozen=True)
class Cleaning:
    run: Path
    files: list[str]
    """Within the run folder."""
    bytes: int
    dry_run: bool

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return as_json(self)


def run_list_blocks(listed: RunList) -> list[Block]:
    if not listed.runs:
        return [f"{listed.folder} holds no run folders."]
    rows = [
        [
            run.run.name,
            f"{datetime.fromisoformat(run.created).astimezone():%Y-%m-%d %H:%M}" if run.created else "",
            run.state,
            f"{run.folds_ended}/{run.folds}" if run.folds else "",
            ""
            if run.best_score is None
            else f"{run.metric} {format_metric(run.best_score)}{_MARKS.get(run.method or '', '')}",
            format_bytes(run.bytes),
            run.error or format_settings(run.settings),
        ]
        for run in listed.runs
    ]
    title = f"{counted(listed.runs, 'run')} in {listed.folder}, with {format_bytes(sum(r.bytes for r in listed.runs))}"
    return [Table(title, ["run", "begun", "state", "folds", "score", "size", "differs in"], rows)]


def format_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"
