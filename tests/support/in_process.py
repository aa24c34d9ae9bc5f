"""Runs a command in the test's own process, for tests in which no process is the point. A fork costs more than they do.

The pool's runner is this process, and the user's code is checked in it too. An export is proven in a fork. All else is
the command as users run it.
"""

import gc
import os
import signal
import sys
from contextlib import ExitStack, chdir, contextmanager
from types import SimpleNamespace

import pytest
import torch

from parallel_trainer.checks import trials
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.execution import local, stacking
from parallel_trainer.execution.driver import train_group
from parallel_trainer.experiment import experiment
from parallel_trainer.inference import export_proof
from parallel_trainer.processes.fresh_interpreter import callers_state_kept
from parallel_trainer.processes.signals import STOP_SIGNALS
from parallel_trainer.support import user_code
from parallel_trainer.support.errors import picklable_error
from tests.support.cheap_forks import run_forked
from tests.support.rehearsals import remembering_rehearsals


class InlinePool:
    def __init__(self, plan, groups, runners, host, exclusive_gpus):
        assert host.workers == 1
        self._plan, self._groups, self._host, host.cores = plan, groups, host, 1  # math threads would prevent forks

    def run(self):
        for group in self._groups:
            yield from train_group(self._plan, group, self._host, lambda fold: LocalEngine(fold, self._host, None))


def call_here(function, *details):
    try:
        return function()
    except Exception as error:
        raise picklable_error(error) from None


@contextmanager
def as_a_command(cwd, out, err, spy):
    """Give the process a command's folder and output, and afterwards undo what the command did to it."""
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(local, "Pool", InlinePool)
        patch.setattr(local, "Runners", lambda plan: SimpleNamespace(experiment=None, close=lambda: None))
        patch.setattr(stacking, "call_in_fork", call_here)
        patch.setattr(trials, "call_in_fork", call_here)
        patch.setattr(experiment, "check_in_fork", remembering_rehearsals(cwd))
        patch.setattr(export_proof, "subprocess", SimpleNamespace(run=run_forked, DEVNULL=None))
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr(gc, "freeze", lambda: None)
        for number, name, file in ((1, "stdout", out), (2, "stderr", err)):
            stack.callback(os.close, kept := os.dup(number))
            stack.callback(os.dup2, kept, number)
            os.dup2(file.fileno(), number)
            patch.setattr(sys, name, stack.enter_context(os.fdopen(number, "w", 1, closefd=False)))
        stack.callback(torch._C._set_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        for number in STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.getsignal(number))
        for context in (chdir(cwd), callers_state_kept(), _own_imports(), torch.compiler.set_stance("default")):
            stack.enter_context(context)
        if spy:
            spy(patch)
        yield


@contextmanager
def _own_imports():
    """The next command reads the user's files again, and no earlier one's count for this."""
    before = set(sys.modules)
    user_code.forget()
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            if user_code.user_file(sys.modules[name]):
                del sys.modules[name]
        user_code.forget()
