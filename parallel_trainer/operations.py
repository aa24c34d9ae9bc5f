"""Where the work of each command that computes begins. A function here imports that work and returns it.

The work loads torch, which takes seconds. So the command line and the Python API name one of these functions, and it
is called only once the input is checked, in the process that will do the work. Each operation takes `emit` last.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path

    from parallel_trainer.interface.assessment import Assessment
    from parallel_trainer.interface.audit import Difference, Replay, Verification
    from parallel_trainer.interface.results import Predictions, RunResult


def train() -> Callable[..., RunResult]:
    from parallel_trainer.data import sklearn_preload

    sklearn_preload.start()

    from parallel_trainer.sweeps.run import run_experiment

    return run_experiment


def verify() -> Callable[..., Verification]:
    from parallel_trainer.audit.verify import verify_experiment

    return verify_experiment


def diff() -> Callable[..., Difference]:
    from parallel_trainer.audit.diff import diff_runs

    return diff_runs


def replay() -> Callable[..., Replay]:
    from parallel_trainer.audit.replay import replay_run

    return replay_run


def test() -> Callable[..., RunResult]:
    from parallel_trainer.inference.test import test_models

    return test_models


def predict() -> Callable[..., Predictions]:
    from parallel_trainer.inference.predict import predict_rows

    return predict_rows


def export() -> Callable[..., Path]:
    from parallel_trainer.inference.export import export_models

    return export_models


def assess() -> Callable[..., Assessment]:
    from parallel_trainer.analysis.assess import assess_run

    return assess_run


def report() -> Callable[..., Path]:
    from parallel_trainer.analysis.report import write_report

    return write_report


def init() -> Callable[..., Path]:
    from parallel_trainer.quickstart.init import write_first_config

    return write_first_config
