"""The Python API. It imports no torch: the work is done in a fresh interpreter."""

from parallel_trainer.api.checks import diff, replay, verify
from parallel_trainer.api.first_steps import init, inspect
from parallel_trainer.api.functions import compare, export, predict, report, sweep, test, train
from parallel_trainer.audit.findings import Difference, Replay, Verification
from parallel_trainer.experiment.events import Event
from parallel_trainer.experiment.inspection import Inspection
from parallel_trainer.experiment.outcomes import Comparison, Predictions
from parallel_trainer.experiment.results import FoldResult, RunResult, TrialResult
from parallel_trainer.models.info import ModelInfo

__all__ = [
    "Comparison",
    "Difference",
    "Event",
    "FoldResult",
    "Inspection",
    "ModelInfo",
    "Predictions",
    "Replay",
    "RunResult",
    "TrialResult",
    "Verification",
    "compare",
    "diff",
    "export",
    "init",
    "inspect",
    "predict",
    "replay",
    "report",
    "sweep",
    "test",
    "train",
    "verify",
]
