"""The short names of the built-in parts.

A built-in part is an import path like any user's, so a config can be checked without importing it.
"""

from typing import Any

MODELS = {
    "mlp": "parallel_trainer.models.mlp:mlp",
    "cnn": "parallel_trainer.models.cnn:cnn",
    "resnet": "parallel_trainer.models.resnet:resnet",
}

LOSSES = {
    "cross_entropy": "parallel_trainer.objectives.losses:CrossEntropy",
    "binary_cross_entropy": "parallel_trainer.objectives.losses:BinaryCrossEntropy",
    "mse": "parallel_trainer.objectives.losses:mse",
    "l1": "parallel_trainer.objectives.losses:l1",
}

METRICS = {
    "accuracy": "parallel_trainer.objectives.metrics:accuracy",
    "top_k_error": "parallel_trainer.objectives.metrics:top_k_error",
    "balanced_accuracy": "parallel_trainer.objectives.metrics:balanced_accuracy",
    "f1": "parallel_trainer.objectives.metrics:f1",
    "roc_auc": "parallel_trainer.objectives.metrics:roc_auc",
    "average_precision": "parallel_trainer.objectives.metrics:average_precision",
    "log_loss": "parallel_trainer.objectives.metrics:log_loss",
    "rmse": "parallel_trainer.objectives.metrics:rmse",
    "mae": "parallel_trainer.objectives.metrics:mae",
    "r2": "parallel_trainer.objectives.metrics:r2",
}
REGRESSION_METRICS = {"rmse", "mae", "r2"}
LOWER_IS_BETTER = {"top_k_error", "log_loss", "rmse", "mae"}

# Each optimizer's settings, with PyTorch's defaults.
_ADAM = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "amsgrad": False}
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 1e-3, "momentum": 0.0, "dampening": 0.0, "nesterov": False, "weight_decay": 0.0},
    "adam": {**_ADAM, "weight_decay": 0.0},
    "adamw": {**_ADAM, "weight_decay": 1e-2},
    "adadelta": {"lr": 1.0, "rho": 0.9, "eps": 1e-6, "weight_decay": 0.0},
}

DIGITS = "builtin:digits"
