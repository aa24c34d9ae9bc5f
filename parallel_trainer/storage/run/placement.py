"""Which folder a command works in, and the running number of a new one."""

import glob
import itertools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from parallel_trainer.storage.files.atomic import storing, write_text
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.locks import file_lock

_OUR_NAMES = re.compile(
    r"(run|search|summary|warnings)\.json|config\.yaml|(splits|data-digests)\.h5|folds\.csv|out-of-fold\.(csv|h5)|reads\.jsonl|log\.txt"
    r"|git\.diff|(late-)?code|frozen|nested|warm-start|trial-\d+"
)


class Placement:
    """The folder `base`, and the folders `base-2`, `base-3`, … that `--fresh` has made beside it."""

    def __init__(self, base: Path) -> None:
        self.base = base if base.name not in ("", "..") else base.resolve()
        self._home = self.base.parent

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other starting commands out while a folder is chosen and made."""
        if RunFolder(self.base).exists() and not any(os.access(path, os.W_OK) for path in (self._home, self.base)):
            yield  # nothing can be made here, so the run can only be read
            return
        try:
            self._home.mkdir(parents=True, exist_ok=True)
            if not os.access(self._home, os.W_OK):
                self._home = self.base
            held = file_lock(self._home / ".run-number.lock").acquire()
        except OSError as error:
            raise InputError(
                f"Cannot make the run folder {self.base}: {error.strerror}. Choose another --out."
            ) from None
        with held:
            yield

    def current(self, holds_experiment: Callable[[RunFolder], bool]) -> RunFolder:
        """Return the newest fresh folder of this experiment, or else the base, which may not exist yet."""
        for number in sorted(self._numbers(), reverse=True):
            folder = self._numbered(number)
            with suppress(InputError):
                if folder.record["fresh_of"] == self.base.name and holds_experiment(folder):
                    return folder
        return _usable(RunFolder(self.base))

    def fresh(self) -> RunFolder:
        if not RunFolder(self.base).exists() and not any(self.base.glob("trial-*/fold-*")):
            return _usable(RunFolder(self.base))
        return self._numbered(max(self._numbers(), default=1) + 1)

    def next_number(self) -> int:
        counter = self._home / ".run-number"
        with storing(counter):
            last = counter.read_text().strip() if counter.exists() else ""
        number = int(last) + 1 if last.isdecimal() else 1
        write_text(counter, f"{number}\n")
        return number

    def runs_named(self, name: str) -> list[RunFolder]:
        """Return the neighbouring runs that were made from a config of this name, the newest first."""
        found = []
        for path in self.base.parent.glob(f"{glob.escape(name)}-*/run.json"):
            with suppress(InputError):
                run = RunFolder(path.parent)
                if run.record["name"] == name:
                    found.append(run)
        return sorted(found, key=lambda run: (run.record["created"], run.record["number"]), reverse=True)

    def _numbers(self) -> list[int]:
        paths = self.base.parent.glob(f"{glob.escape(self.base.name)}-*")
        return [int(end) for path in paths if (end := path.name.removeprefix(f"{self.base.name}-")).isdecimal()]

    def _numbered(self, number: int) -> RunFolder:
        return RunFolder(self.base.with_name(f"{self.base.name}-{number}"))


def _usable(folder: RunFolder) -> RunFolder:
    if folder.path.exists() and not folder.path.is_dir():
        raise InputError(f"{folder.path} is a file. Give --out a folder.")
    # The lock file comes first, so it marks a run whose making was cut short.
    if not folder.exists() and not folder.lock_file.exists():
        for path in sorted(folder.path.glob("*")):
            if _OUR_NAMES.fullmatch(path.name):
                raise InputError(
                    f"{folder.path} is not a run folder, and its {path.name} would be lost. Choose another --out."
                )
    return folder


def check_output(output: Path, may_be_replaced: Callable[[Path], bool]) -> None:
    """Refuse a command's output where a run keeps its own files, or where it would replace what another has written."""
    path = output.resolve()
    for inner, folder in itertools.pairwise([path, *path.parents]):
        if _OUR_NAMES.fullmatch(inner.name) and RunFolder(folder).exists() and RunFolder(folder).splits_file.exists():
            raise InputError(f"{output} belongs to the run in {folder}. Choose another --output.")
    if output.is_file() and output.stat().st_size and not may_be_replaced(output):
        raise InputError(
            f"{output} was not written by this command, and would be lost. Remove it, or choose another --output."
        )
