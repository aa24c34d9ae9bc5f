"""The Python API. It imports no torch: the work is done in a fresh interpreter."""

from parallel_trainer.api.first_steps import init, inspect
from parallel_trainer.api.functions import compare, export, predict, report, sweep, test, train
from parallel_trainer.experiment.events import Event
from parallel_trainer.experiment.inspection import Inspection
from parallel_trainer.experiment.outcomes import Comparison, Predictions
from parallel_trainer.experiment.results import FoldResult, RunResult, TrialResult
from parallel_trainer.models.info import ModelInfo

__all__ = [
    "Comparison",
    "Event",
    "FoldResult",
    "Inspection",
    "ModelInfo",
    "Predictions",
    "RunResult",
    "TrialResult",
    "compare",
    "export",
    "init",
    "inspect",
    "predict",
    "report",
    "sweep",
    "test",
    "train",
]
