"""A run folder: where things lie in it, its record, and the warnings that outlast the command that printed them."""

import functools
import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from parallel_trainer.config import yaml_text
from parallel_trainer.config.conflicts import is_used_by_fit
from parallel_trainer.config.keys import flatten, with_settings
from parallel_trainer.config.schema import Config
from parallel_trainer.data.folds import FoldId, Splits
from parallel_trainer.storage import migrate
from parallel_trainer.storage.files.arrays import read_splits
from parallel_trainer.storage.files.atomic import read_json, storing, unreadable, write_json
from parallel_trainer.storage.fold.folder import FoldFolder
from parallel_trainer.storage.run.record import FORMAT, RunRecord
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.locks import file_lock
from parallel_trainer.support.text import plain_text
from parallel_trainer.version import VERSION


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "run.json"
        self.lock_file = path / ".lock"
        self.in_use_file = path / ".in-use"
        self.decisions_file = path / "search.json"
        self.nested_predictions = path / "nested" / "out-of-fold.h5"
        self.warnings_file = path / "warnings.json"
        self.splits_file = path / "splits.h5"
        self.summary_file = path / "summary.json"
        self.reads_file = path / "reads.jsonl"
        self.code = path / "code"
        self.late_code = path / "late-code"

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """Return an existing run folder, of a format that this version can read."""
        folder = cls(path)
        if not folder.exists():
            raise InputError(f"{path} is not a run folder: it has no run.json. Give the folder that train printed.")
        folder.record  # noqa: B018
        return folder

    def exists(self) -> bool:
        return self.record_file.is_file()

    @property
    def is_writable(self) -> bool:
        return os.access(self.path, os.W_OK)

    @property
    def origin(self) -> list[int] | None:
        """The inode and the time of change of a file that is written once. No copy and no archive can keep these."""
        with suppress(OSError):
            found = self.splits_file.stat()
            return [found.st_ino, found.st_ctime_ns]
        return None

    @functools.cached_property
    def record(self) -> RunRecord:
        record = read_json(self.record_file)
        if not isinstance(record, dict) or type(record.get("format")) is not int:
            raise InputError(f"{self.record_file} was not written by parallel-trainer. Choose another folder.")
        if record["format"] > FORMAT:
            raise InputError(
                f"{self.path} has format {record['format']}, from parallel-trainer {record.get('version')}. "
                f"This version, {VERSION}, reads up to format {FORMAT}. Upgrade parallel-trainer."
            )
        return cast(RunRecord, migrate.record(record))

    def write_record(self, record: RunRecord) -> None:
        write_json(self.record_file, record)
        self.record = record

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the files that all folds share. Nobody holds them for long."""
        with storing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            held = file_lock(self.lock_file).acquire()
        with held:
            vars(self).pop("record", None)
            yield

    @property
    def trial_numbers(self) -> list[int]:
        return [trial["trial"] for trial in self.record["trials"]]

    def settings(self, trial: int) -> dict[str, Any]:
        return self.record["trials"][trial - 1]["settings"]

    def trial_path(self, trial: int) -> Path:
        return self.path / f"trial-{trial}"

    def config(self, trial: int) -> Config:
        """Return a trial's config, with defaults filled in."""
        path = self.trial_path(trial) / "config.json"
        try:
            return Config.model_validate(read_json(path))
        except ValidationError as error:
            raise unreadable(path, error) from None

    def write_config(self, trial: int, config: Config) -> None:
        write_json(self.trial_path(trial) / "config.json", config.model_dump())

    def config_text(self, trial: int, epochs: int | None = None) -> str:
        settings = self.config(trial).model_dump(exclude_none=True)
        settings["train"]["epochs"] = epochs or settings["train"]["epochs"]
        if "fit" in settings:
            settings = with_settings({}, {key: own for key, own in flatten(settings).items() if is_used_by_fit(key)})
        return yaml_text.dump(settings)

    def warm_start_file(self, digest: str) -> Path:
        return self.path / "warm-start" / f"{digest}.safetensors"

    def splits(self) -> Splits:
        return read_splits(self.splits_file)

    def fold(self, trial: int, fold: FoldId) -> FoldFolder:
        return FoldFolder(self.trial_path(trial) / fold.folder_name)

    def started_folds(self, trial: int, *, with_members: bool = False) -> list[FoldId]:
        """A bag has started once one of its members has."""
        names = (path.name.removeprefix("fold-") for path in self.trial_path(trial).glob("fold-*"))
        folds = {FoldId.parse(name) for name in names if re.fullmatch(r"(all|\d+(\.\d+)?)(-member-\d+)?", name)}
        return sorted({fold.bag for fold in folds} | (folds if with_members else set()))

    def log(self, message: str) -> None:
        """Append to the log. A failure is left for the next checkpoint to report."""
        with suppress(OSError), (self.path / "log.txt").open("a", errors="backslashreplace") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {plain_text(message)}\n")


def runs_in(place: Path) -> list[RunFolder]:
    """Return the run that `place` is, or else those that lie directly in it."""
    records = [place / "run.json"] if (place / "run.json").is_file() else sorted(place.glob("*/run.json"))
    return [RunFolder(record.parent) for record in records]


def read_warnings(run: RunFolder) -> list[str]:
    return sorted({text for texts in _kept(run).values() for text in texts})


def keep_warnings(
    run: RunFolder, *, preparation: Collection[str] | None = None, training: Collection[str] = ()
) -> None:
    """Each command prepares the experiment anew, so its warnings replace the last one's. Training's are added."""
    with run.locked():
        old = _kept(run)
        new = {
            "preparation": old["preparation"] if preparation is None else sorted(preparation),
            "training": sorted({*old["training"], *training}),
        }
        if new != old:
            write_json(run.warnings_file, new)


def _kept(run: RunFolder) -> dict[str, list[str]]:
    return read_json(run.warnings_file) if run.warnings_file.exists() else {"preparation": [], "training": []}
