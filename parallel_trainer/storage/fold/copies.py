"""Copies a fold into another run. Nothing is linked, so neither folder can harm the other."""

import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parallel_trainer.interface.results import HistoryLine, MetricValues, StepLine
from parallel_trainer.storage.files.atomic import as_lines, storing, write_json, write_text, writing
from parallel_trainer.storage.fold.checkpoint import Checkpoints, Saved
from parallel_trainer.storage.fold.folder import FoldFolder, Reuse


@dataclass(frozen=True)
class MetricChange:
    """How the metrics of the new run differ from those of the old, by their titles."""

    new: Sequence[str]  # or changed
    gone: Collection[str]  # or changed

    def unchanged(self, values: MetricValues) -> MetricValues:
        return {n: v for n, v in values.items() if not any(f"{n}/".startswith(f"{title}/") for title in self.gone)}

    def applied_to(self, line: HistoryLine) -> HistoryLine:
        changed: HistoryLine = {**line, "train": self.unchanged(line["train"])}
        if line["validation"] is not None:
            changed["validation"] = self.unchanged(line["validation"]) | dict.fromkeys(self.new)
        if absent := [*(title for title in changed.pop("absent", []) if title not in self.gone), *self.new]:
            changed["absent"] = absent
        return changed


@dataclass(frozen=True)
class FoldCopy:
    """What one run can give of a fold: its model, its checkpoint, or both."""

    run: Path
    files: list[tuple[Path, str]]  # each with its name in the new fold's folder
    history: list[HistoryLine]
    result: dict[str, Any] | None
    checkpoint: Saved | None
    steps: list[StepLine]
    frozen: Collection[Path]  # the run's files of frozen weights that the others name

    def write(self, folder: FoldFolder) -> None:
        """The checkpoint comes last: a fold that has none is copied again after a crash."""
        places = {path: folder.path / name for path, name in self.files}
        for path in self.frozen:
            if not (place := folder.path.parents[1] / path.parent.name / path.name).exists():
                places[path] = place
        for path, place in places.items():
            with path.open("rb") as original, writing(place) as copy:
                shutil.copyfileobj(original, copy)
        if self.steps:
            write_text(folder.steps_file, as_lines(self.steps))
        folder.write_history(self.history)
        write_json(folder.reuse_file, Reuse(run=str(self.run), result=self.result))
        if self.checkpoint is not None:
            Checkpoints(folder.path).save(self.checkpoint[0], self.checkpoint[1] | {"history": self.history})


def discard_copy(folder: FoldFolder) -> None:
    """Leave a fold as if it had never begun. Where it came from is forgotten last."""
    with storing(folder.path):
        folder.result_file.unlink(missing_ok=True)
        for path in [*Checkpoints(folder.path).files(), *folder.result_parts, folder.history_file, folder.steps_file]:
            path.unlink(missing_ok=True)
        for epoch in folder.snapshot_epochs():
            folder.snapshot(epoch).unlink()
        folder.reuse_file.unlink(missing_ok=True)
