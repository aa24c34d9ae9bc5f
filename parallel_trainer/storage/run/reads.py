"""reads.jsonl: a digest of each file that the user's code has read, and of each model as it was built.

Any process adds a line when it first meets a file, so one that is read only in training counts too. No file is copied:
it may be large, or hold a password. One that the code also writes, such as a cache or a log, does not count.
"""

import functools
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from parallel_trainer.storage.files.atomic import as_lines, storing, write_text
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support import opened_files
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.opened_files import Content, Version


def write_reads(run: RunFolder, home: Path, initial_weights: Mapping[str, str]) -> None:
    """Begin a new run's record. A file within `home`, the config's folder, goes by its path from there."""
    files = [_line(path, content, home) for path, content in opened_files.known.items()]
    write_text(run.reads_file, as_lines([{"initial_weights": dict(initial_weights)}, *files]))


def record_late_reads(run: RunFolder, home: Path) -> None:
    """Add the files that the record lacks: now, and as this process or its children open them."""
    recorded = _files(run, home)
    opened_files.on_open = functools.partial(_record, run, home, recorded)
    for path, content in opened_files.known.items():
        _record(run, home, recorded, path, content)


def changed_reads(run: RunFolder, home: Path, initial_weights: Mapping[str, str]) -> list[str]:
    """Return a phrase for each thing that is no longer what the run has read."""
    changes = [f"{path}, which the code reads, {change}" for path, change, _ in _changed_files(run, home)]
    if not changes and any(own != initial_weights.get(key, own) for key, own in _initial_weights(run).items()):
        return ["the model starts from other weights or computes other values, as if a file that it reads had changed"]
    return changes


def todays_reads(run: RunFolder, home: Path, initial_weights: Mapping[str, str]) -> list[str | None]:
    """Return digests of what has taken the place of those things."""
    return [*(digest for *_, digest in _changed_files(run, home)), *sorted(set(initial_weights.values()))]


def note_as_read(run: RunFolder, home: Path) -> None:
    """Count another run's files among this one's, since its folds are taken over."""
    for path, content in _files(run, home).items():
        opened_files.note(path, is_written=content is None)


def files_read(run: RunFolder, home: Path) -> list[Path]:
    return [path for path, content in _files(run, home).items() if content]


def _changed_files(run: RunFolder, home: Path) -> Iterator[tuple[Path, str, str | None]]:
    recorded = _files(run, home)
    for path, content in recorded.items():
        now = content and opened_files.content_of(path, content)
        if content and (now is None or now.digest != content.digest):
            yield path, "changed" if now else "is gone", now and now.digest
    if run.reads_file.exists():  # which a release before this record did not write
        begun = opened_files.version_of(run.splits_file).modified
        for path, content in opened_files.known.items():
            if content and path not in recorded and content.version.changed > begun:
                yield path, "is new", content.digest


def _record(run: RunFolder, home: Path, recorded: dict[Path, Content | None], path: Path, now: Content | None) -> None:
    if now and (last := recorded.get(path)) and last.digest != now.digest:
        recorded |= _files(run, home)  # another process may have written it
        if recorded[path]:
            raise InputError(
                f"{path}, which your code reads, has changed since {run.path} began. Put it back and run the same "
                "command to go on; or run it as it is, to train anew."
            )
    if (path not in recorded or (recorded[path] and not now)) and run.is_writable:
        recorded[path] = now
        with storing(run.reads_file), run.reads_file.open("a") as file:
            file.write("\n" + as_lines([_line(path, now, home)]))  # after whatever a crash has left of a line


def _line(path: Path, content: Content | None, home: Path) -> dict[str, Any]:
    home = home.resolve()
    return {"path": str(path.relative_to(home) if path.is_relative_to(home) else path), "content": content}


def _files(run: RunFolder, home: Path) -> dict[Path, Content | None]:
    found: dict[Path, Content | None] = {}
    home = home.resolve()
    for line in _lines(run):
        if "path" in line and (line["content"] is None or home / line["path"] not in found):
            found[home / line["path"]] = line["content"] and Content(line["content"][0], Version(*line["content"][1]))
    return found


def _initial_weights(run: RunFolder) -> dict[str, str]:
    return next(_lines(run), {}).get("initial_weights", {})


def _lines(run: RunFolder) -> Iterator[dict[str, Any]]:
    for line in run.reads_file.read_bytes().splitlines() if run.reads_file.exists() else ():
        with suppress(ValueError):
            yield json.loads(line)
