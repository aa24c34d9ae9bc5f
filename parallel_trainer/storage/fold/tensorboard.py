"""A fold's history as TensorBoard events."""

import importlib.util
import shutil
from collections.abc import Iterable
from pathlib import Path

from parallel_trainer.interface.results import HistoryLine, StepLine
from parallel_trainer.support.errors import missing_extra


def check_installed() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise missing_extra("logging.tensorboard", "tensorboardX", "logging.tensorboard")


class TensorBoard:
    """Starts again from `history` and `steps`, so that lines which a crash made repeat appear once."""

    def __init__(self, folder: Path, history: Iterable[HistoryLine], steps: Iterable[StepLine]) -> None:
        from tensorboardX import SummaryWriter

        shutil.rmtree(folder, ignore_errors=True)
        self._writer = SummaryWriter(str(folder), flush_secs=10)
        for line in history:
            self.add(line)
        self.add_steps(steps)

    def add(self, line: HistoryLine) -> None:
        self._writer.add_scalar("lr", line["lr"], line["epoch"])
        for group in ("train", "validation", "seconds"):
            for name, value in (line[group] or {}).items():
                if value is not None:
                    self._writer.add_scalar(f"{group}/{name}", value, line["epoch"])

    def add_steps(self, lines: Iterable[StepLine]) -> None:
        for line in lines:
            for name, value in line.items():
                if value is not None and name not in ("step", "epoch"):
                    self._writer.add_scalar(f"steps/{name}", value, line["step"])

    def close(self) -> None:
        self._writer.close()
