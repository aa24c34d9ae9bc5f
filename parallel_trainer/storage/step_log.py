"""steps.jsonl: a line for every few optimizer steps. No checkpoint holds these, so a resume cuts the file back."""

import os
from contextlib import suppress
from pathlib import Path

from parallel_trainer.interface.results import StepLine
from parallel_trainer.storage.atomic import as_lines, storing, whole_lines, write_text


class StepLog:
    def __init__(self, path: Path) -> None:
        self._path = path

    def lines(self) -> list[StepLine]:
        return whole_lines(self._path)

    def keep_up_to(self, step: int) -> None:
        if self._path.exists():
            write_text(self._path, as_lines(line for line in self.lines() if line["step"] <= step))

    def append(self, lines: list[StepLine]) -> None:
        with storing(self._path), self._path.open("a") as file:
            file.write(as_lines(lines))

    def sync(self) -> None:
        """Call it before a checkpoint is written, which then speaks for these lines."""
        with storing(self._path), suppress(FileNotFoundError), self._path.open("rb") as file:
            os.fsync(file.fileno())
