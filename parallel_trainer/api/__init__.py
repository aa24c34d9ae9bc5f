"""The Python API: each function is the command of the same name, with its flags as keyword arguments.

It imports no torch, since the work is done in a fresh interpreter. The package's `__all__` says what is public.
"""

# ruff: noqa: F401

from parallel_trainer.api.analysis import assess, clean, compare, diff, inspect, replay, report, runs
from parallel_trainer.api.inference import export, predict, test
from parallel_trainer.api.training import init, sweep, train, verify
from parallel_trainer.interface.assessment import Assessment
from parallel_trainer.interface.audit import Difference, Replay, Verification
from parallel_trainer.interface.events import Event
from parallel_trainer.interface.housekeeping import Cleaning, RunList
from parallel_trainer.interface.results import Comparison, FoldResult, Predictions, RunResult, TrialResult
from parallel_trainer.quickstart.inspect import Inspection
from parallel_trainer.runtime.info import ModelInfo
