"""Locks on files that end with their holder, on file systems with `flock` and without."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

LEASE_SECONDS = 20.0

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def file_lock(path: Path) -> filelock.BaseFileLock:
    """Without `flock`, as on some Lustre mounts, it is a lease: its holder renews it, and it lapses when that dies.

    filelock's own fallback is a marker file, which another machine would find held for ever.
    """
    if has_flock(path):
        return filelock.FileLock(path)

    def leave(loss: object) -> None:  # as a crash would: another process may be writing by now
        os.write(2, f"Error: {path} was taken over while this process stood still. Run the command again.\n".encode())
        os._exit(1)

    return filelock.SoftFileLease(_lease(path), lease_duration=LEASE_SECONDS, on_compromise=leave)


def has_flock(path: Path) -> bool:
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError as error:
        return error.errno not in _NO_FLOCK
    finally:
        os.close(descriptor)
    return True


@contextmanager
def shared_lock(path: Path) -> Iterator[None]:
    """Keep nobody out, but let `is_locked` see this process. Without `flock` it does nothing."""
    with path.open("a+") as file:
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_SH)
        yield


def is_locked(path: Path) -> bool:
    """Tell whether a live process holds a lock of either kind. It writes nothing."""
    with suppress(OSError):
        return time.time() - _lease(path).stat().st_mtime < LEASE_SECONDS
    # NFS gives an exclusive lock only on a file that is open for writing.
    with suppress(OSError), path.open("r+" if os.access(path, os.W_OK) else "r") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _lease(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")
