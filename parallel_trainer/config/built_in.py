"""The short names of the built-in parts.

A built-in part is an import path like any user's, so a config can be checked without importing it.
"""

from typing import Any

MODELS = {
    "mlp": "parallel_trainer.models.built_in:mlp",
    "cnn": "parallel_trainer.models.built_in:cnn",
    "resnet": "parallel_trainer.models.built_in:resnet",
    "lstm": "parallel_trainer.models.built_in:lstm",
    "gru": "parallel_trainer.models.built_in:gru",
    "towers": "parallel_trainer.models.built_in:towers",
}

LOSSES = {
    "cross_entropy": "parallel_trainer.objectives.losses:CrossEntropy",
    "binary_cross_entropy": "parallel_trainer.objectives.losses:BinaryCrossEntropy",
    "mse": "parallel_trainer.objectives.losses:mse",
    "l1": "parallel_trainer.objectives.losses:l1",
    "dice": "parallel_trainer.objectives.dice:dice_loss",
    "cosine_embedding": "parallel_trainer.objectives.losses:CosineEmbedding",
    "cox": "parallel_trainer.objectives.survival:Cox",
    "model": "parallel_trainer.objectives.losses:FromModel",
}

TRANSFORMS = {"flip_and_crop": "parallel_trainer.data.augment:FlipAndCrop"}

METRICS = {
    "accuracy": "parallel_trainer.objectives.metrics:accuracy",
    "top_k_error": "parallel_trainer.objectives.metrics:top_k_error",
    "balanced_accuracy": "parallel_trainer.objectives.metrics:balanced_accuracy",
    "f1": "parallel_trainer.objectives.metrics:f1",
    "sensitivity": "parallel_trainer.objectives.metrics:sensitivity",
    "specificity": "parallel_trainer.objectives.metrics:specificity",
    "precision": "parallel_trainer.objectives.metrics:precision",
    "mcc": "parallel_trainer.objectives.metrics:mcc",
    "brier": "parallel_trainer.objectives.metrics:brier",
    "roc_auc": "parallel_trainer.objectives.metrics:roc_auc",
    "average_precision": "parallel_trainer.objectives.metrics:average_precision",
    "interpolated_map": "parallel_trainer.objectives.metrics:interpolated_map",
    "log_loss": "parallel_trainer.objectives.metrics:log_loss",
    "rmse": "parallel_trainer.objectives.metrics:rmse",
    "mae": "parallel_trainer.objectives.metrics:mae",
    "r2": "parallel_trainer.objectives.metrics:r2",
    "dice": "parallel_trainer.objectives.dice:dice",
    "mpjpe": "parallel_trainer.objectives.pose:mpjpe",
    "concordance": "parallel_trainer.objectives.survival:concordance",
}
REGRESSION_METRICS = {"rmse", "mae", "r2"}
LOWER_IS_BETTER = {"top_k_error", "log_loss", "brier", "rmse", "mae", "mpjpe"}
# Means over rows, which workers compute shard by shard. The others need all the rows at once.
PER_ROW_METRICS = {"accuracy", "top_k_error", "log_loss", "brier", "mae", "dice"}
FROM_SCIKIT_LEARN = {"f1", "roc_auc", "average_precision"}
# Called as a user's metric is, with outputs and targets, whatever the task.
TASK_FREE_METRICS = {"dice", "mpjpe", "concordance"}

# Each optimizer's settings, with PyTorch's defaults.
_ADAM = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "amsgrad": False}
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 1e-3, "momentum": 0.0, "dampening": 0.0, "nesterov": False, "weight_decay": 0.0},
    "caffe_sgd": {"lr": 1e-3, "momentum": 0.0, "weight_decay": 0.0},
    "asgd": {"lr": 1e-2, "weight_decay": 0.0},
    "adam": {**_ADAM, "weight_decay": 0.0},
    "adamw": {**_ADAM, "weight_decay": 1e-2},
    "adadelta": {"lr": 1.0, "rho": 0.9, "eps": 1e-6, "weight_decay": 0.0},
    "lbfgs": {"lr": 1.0, "max_iter": 20, "history_size": 10, "line_search_fn": None, "weight_decay": 0.0},
    "cg": {"max_iter": 20, "weight_decay": 0.0},
}
LINE_SEARCHES = {"lbfgs", "cg"}

# How the names begin of figures that are only logged, and of a loss's own parameters among the model's.
LOGGED = "log/"
OF_THE_LOSS = "loss/"

DIGITS = "builtin:digits"
CLIPS = "builtin:clips"
