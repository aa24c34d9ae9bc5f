"""Reads every item of a `Dataset` once, so that all of them are part of the experiment.

Where items come from files, the hashes are cached until the Dataset or a file's size or time of change differs. That
needs to know all the files, so it is done only if each item opens one through Python, the Dataset keeps no other open,
and the process has read no more bytes than those hold. Any other Dataset is read by every command.
"""

import functools
import itertools
import os
import time
import zipfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from parallel_trainer import exact
from parallel_trainer.data.row_hashes import as_float32
from parallel_trainer.parts.object_digest import HoldsHandle, object_digest
from parallel_trainer.processes.forked_call import Fork
from parallel_trainer.support import opened_files
from parallel_trainer.support.machine import usable_cpus
from parallel_trainer.support.nested import leaves

_FIRST_ROWS = 64  # show whether there are files, and how long the rest will take
_WORTH_FORKING_SECONDS = 2
_REREAD_BYTES = 2**14  # of a file's head, which a reader may buffer again and again
_IO_COUNTS = Path("/proc/self/io")

Read = Callable[[int], tuple[Any, Any]]
"""Gives a row's inputs and its target. Where they cannot be told apart, the inputs are the whole item."""


class ItemHashes(NamedTuple):
    items: np.ndarray  # uint64
    inputs: np.ndarray  # uint64, as `hashes_of` gives for arrays
    targets: np.ndarray  # each row's; empty unless all are single numbers


class _Part(NamedTuple):
    hashes: ItemHashes
    files: dict[str, opened_files.Version] | None  # None if they may not be all that was read


def hash_items(read: Read, rows: int, cache: Path | None, state: object) -> ItemHashes:
    """`state` holds the Dataset, and all else that decides its items."""
    started = time.perf_counter()
    parts = [_hash_rows(read, range(min(rows, _FIRST_ROWS)))]
    if rows <= _FIRST_ROWS:
        return parts[0].hashes
    is_slow = (time.perf_counter() - started) * rows / _FIRST_ROWS > _WORTH_FORKING_SECONDS
    entry = _entry(cache, (state, exact.is_on())) if cache and parts[0].files else None
    if entry and (cached := _cached(entry)):
        return cached
    # Forks would share their place in a file that stays open.
    count = usable_cpus() if is_slow and parts[0].files else 1
    edges = np.linspace(_FIRST_ROWS, rows, count + 1).astype(np.int64).tolist()
    parts += _in_forks(read, list(itertools.starmap(range, itertools.pairwise(edges))))
    found = ItemHashes(*map(np.concatenate, zip(*(part.hashes for part in parts), strict=True)))
    found = found if len(found.targets) == rows else found._replace(targets=np.zeros(0))
    if entry and all(part.files is not None for part in parts):
        _store(entry, found, {path: version for part in parts for path, version in (part.files or {}).items()})
    return found


def _in_forks(read: Read, spans: list[range]) -> list[_Part]:
    """What a fork does not deliver is read here, where an error shows as it is."""
    with ExitStack() as started:
        forks = []
        for span in spans[1:]:
            forks.append(Fork(functools.partial(lambda own, channel: channel.send(_hash_rows(read, own)), span)))
            started.callback(forks[-1].end)
        parts = [_hash_rows(read, spans[0])]
        for fork, span in zip(forks, spans[1:], strict=True):
            try:
                parts.append(fork.channel.receive())
            except OSError:
                parts.append(_hash_rows(read, span))
    return parts


def _hash_rows(read: Read, rows: range) -> _Part:
    items, inputs, targets, all_open_files, before = [], [], [], True, _bytes_read()
    with opened_files.listing_reads() as opened:
        for row in rows:
            count, (own, target) = len(opened), read(row)
            all_open_files &= len(opened) > count
            arrays, of_target = arrays_in(own), arrays_in(target)
            items.append(
                _hash(
                    [*arrays, *of_target], lambda array: repr((array.dtype.str, array.shape)).encode() + array.tobytes()
                )
            )
            inputs.append(_hash(arrays, lambda array: as_float32(array).tobytes()))
            if len(of_target) == 1 and not isinstance(target, Mapping) and getattr(of_target[0], "size", 0) == 1:
                targets.append(np.asarray(of_target[0]).item())
    after, known = _bytes_read(), sum(own.size + min(2 * own.size, _REREAD_BYTES) for _, own in opened)
    is_all = all_open_files and before is not None and after is not None and after - before <= known + 2**10
    hashes = ItemHashes(np.array(items, np.uint64), np.array(inputs, np.uint64), np.array(targets))
    return _Part(hashes, dict(opened) if is_all else None)


def arrays_in(value: Any) -> list[np.ndarray | str]:
    """Return the numbers in an item as arrays, and a digest of anything else."""
    found: list[np.ndarray | str] = []
    for _, leaf in leaves(
        value, is_leaf=lambda own: isinstance(own, list) and all(type(x) in (int, float) for x in own)
    ):
        array = None
        if isinstance(leaf, torch.Tensor | np.ndarray | np.generic | int | float | list):
            with suppress(TypeError, RuntimeError):  # NumPy lacks bfloat16, and sparse tensors
                array = leaf.numpy(force=True) if isinstance(leaf, torch.Tensor) else np.asarray(leaf)
        found.append(array if array is not None and array.dtype.kind in "biuf" else object_digest(leaf))
    return found


def _hash(pieces: list[np.ndarray | str], content: Callable[[np.ndarray], bytes]) -> int:
    return xxhash.xxh3_64_intdigest(b"".join(own.encode() if isinstance(own, str) else content(own) for own in pieces))


def _bytes_read() -> int | None:
    with suppress(OSError):
        return int(_IO_COUNTS.read_text().split()[1])
    return None


def _entry(cache: Path, state: object) -> Path | None:
    with suppress(HoldsHandle):
        key = object_digest(state, handles=False)
        return cache / f"{key[:16]}-{key[16:]}.npz"
    return None


def _cached(entry: Path) -> ItemHashes | None:
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(entry) as stored:
        paths = stored["paths"].tobytes().split(b"\0")
        if np.array_equal(stored["versions"], np.array(list(map(opened_files.version_of, paths)), np.uint64)):
            return ItemHashes(*(stored[name] for name in ItemHashes._fields))
    return None


def _store(entry: Path, hashes: ItemHashes, files: dict[str, opened_files.Version]) -> None:
    """A cache that cannot be written only costs time."""
    paths = np.frombuffer(b"\0".join(map(os.fsencode, files)), np.uint8)
    temporary = entry.with_name(f".{entry.name}.{os.getpid()}")
    with suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                np.savez(file, paths=paths, versions=np.array(list(files.values()), np.uint64), **hashes._asdict())
            temporary.replace(entry)
        finally:
            temporary.unlink(missing_ok=True)
