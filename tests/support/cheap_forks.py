"""Makes the test's process cheap to fork. Every command, and every worker of a command, is such a fork."""

import ctypes
import functools
import gc
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import parallel_trainer
from parallel_trainer.processes import fresh_interpreter
from parallel_trainer.support import user_code

_HUGE_PAGE = 2**21
_LARGEST_HEAP = 2**29  # larger maps are reserved, not used
_MADV_COLLAPSE = 25
_PATH = list(sys.path)  # before any of the user's folders join it


@functools.cache
def warm_up():
    """Train once, so that the caches which Python and the libraries fill on first use are inherited.

    Where there is a GPU, a backward pass starts threads that would not survive a fork.
    """
    if torch.cuda.is_available():
        return
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.yaml")).write_text("{model: mlp, train: {epochs: 4, batch_size: 8}}")
        data = np.eye(3, dtype=np.float32).repeat(20, axis=0), np.arange(3).repeat(20)
        parallel_trainer.train(config, data=data, out=Path(folder, "run"), debug=True, progress=False)
    gc.freeze()  # or each full collection would walk through all of torch and scikit-learn


def use_huge_pages():
    """A fork copies the page table, which huge pages make 512 times shorter. Linux before 6.1 declines."""
    if sys.platform != "linux":
        return
    advise = ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        start, stop = (int(address, 16) for address in span.split("-"))
        if (permissions, inode) == ("rw-p", "0") and stop - start < _LARGEST_HEAP:
            for page in range(-(-start // _HUGE_PAGE), stop // _HUGE_PAGE):
                advise(ctypes.c_void_p(page * _HUGE_PAGE), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)


class ForkedInterpreter:
    """Stands in for the `subprocess.Popen` of a Python API call, whose fresh interpreter takes seconds to start."""

    def __init__(self, command, **options):
        self._status, self.pid = None, os.fork()
        if self.pid == 0:
            try:
                os.setsid()
                sys.argv, sys.stdout = ["-c", command[3]], open(os.devnull, "w")  # noqa: PTH123, SIM115
                user_code.forget()
                os.fsync = lambda descriptor: None
                fresh_interpreter.serve()
            finally:
                os._exit(0)

    def wait(self):
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status

    def kill(self):
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)


def run_forked(command, **options):
    """Stands in for the `subprocess.run` that proves an export. The fork forgets this package and the user's files."""
    with tempfile.TemporaryFile("w+") as errors:
        if (pid := os.fork()) == 0:
            try:
                for name, module in list(sys.modules.items()):
                    if name.startswith("parallel_trainer") or user_code.user_file(module):
                        del sys.modules[name]
                script, *arguments = command[command.index("-c") + 1 :]
                sys.argv, sys.path[:] = ["-c", *arguments], _PATH
                exec(script, {})
                os._exit(0)
            except BaseException:
                print(traceback.format_exc(), file=errors, flush=True)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        errors.seek(0)
        return SimpleNamespace(returncode=status, stderr=errors.read())
