"""A fold's history as TensorBoard events."""

import importlib.util
import shutil
from collections.abc import Iterable
from pathlib import Path

from parallel_trainer.errors import missing_extra
from parallel_trainer.interface.results import HistoryLine


def check_installed() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise missing_extra("logging.tensorboard", "tensorboardX", "logging.tensorboard")


class TensorBoard:
    """Starts again from `history`, so that epochs which a crash made repeat appear once."""

    def __init__(self, folder: Path, history: Iterable[HistoryLine]) -> None:
        from tensorboardX import SummaryWriter

        shutil.rmtree(folder, ignore_errors=True)
        self._writer = SummaryWriter(str(folder), flush_secs=10)
        for line in history:
            self.add(line)

    def add(self, line: HistoryLine) -> None:
        self._writer.add_scalar("lr", line["lr"], line["epoch"])
        for group in ("train", "validation", "seconds"):
            for name, value in (line[group] or {}).items():
                if value is not None:
                    self._writer.add_scalar(f"{group}/{name}", value, line["epoch"])

    def close(self) -> None:
        self._writer.close()
