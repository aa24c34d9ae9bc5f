"""Locks on files that end with their holder, on file systems with `flock` and without."""

import errno
import fcntl
import os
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

    lease = path.with_name(f"{path.name}.lease")
    return filelock.SoftFileLease(lease, lease_duration=LEASE_SECONDS, on_compromise=leave)


def has_flock(path: Path) -> bool:
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError as error:
        return error.errno not in _NO_FLOCK
    finally:
        os.close(descriptor)
    return True
