"""Cross-validate PyTorch models on many worker processes, with the same result bit for bit.

The names in `__all__` are the public API. Each is imported when it is first used, so that the command line
starts at once.
"""

import importlib
import random
from typing import TYPE_CHECKING, Any

from parallel_trainer.support.environment import why_not_here
from parallel_trainer.support.errors import InputError, TrainerError, TrainingError
from parallel_trainer.version import VERSION as __version__

if TYPE_CHECKING:
    from parallel_trainer.api import *  # noqa: F403
    from parallel_trainer.estimators import TrainerClassifier, TrainerRegressor
    from parallel_trainer.models.corrective import *  # noqa: F403

# Only these import torch.
_LAYERS = ("CumulativeSum", "InitUpdate", "InputCoupler", "PredictiveCorrective")
_ESTIMATORS = ("TrainerClassifier", "TrainerRegressor")

__all__ = [  # noqa: F405
    "Assessment",
    "Cleaning",
    "Comparison",
    "CumulativeSum",
    "Difference",
    "Event",
    "FoldResult",
    "InitUpdate",
    "InputCoupler",
    "InputError",
    "Inspection",
    "ModelInfo",
    "Predictions",
    "PredictiveCorrective",
    "Replay",
    "RunList",
    "RunResult",
    "TrainerClassifier",
    "TrainerError",
    "TrainerRegressor",
    "TrainingError",
    "TrialResult",
    "Verification",
    "__version__",
    "assess",
    "clean",
    "compare",
    "diff",
    "export",
    "init",
    "inspect",
    "predict",
    "replay",
    "report",
    "runs",
    "sweep",
    "test",
    "train",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in _LAYERS and (refusal := why_not_here()):
        raise TrainerError(refusal)
    state = random.getstate()  # importing rich draws from the caller's generator
    module = "models.corrective" if name in _LAYERS else "estimators" if name in _ESTIMATORS else "api"
    home = importlib.import_module(f"{__name__}.{module}")
    random.setstate(state)
    return getattr(home, name)


def __dir__() -> list[str]:
    return __all__
