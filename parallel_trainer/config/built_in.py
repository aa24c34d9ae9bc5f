"""The short names of the built-in parts.

A built-in part is an import path like any user's, so a config can be checked without importing it.
"""

from typing import Any, Literal, NamedTuple

MODELS = {
    "mlp": "parallel_trainer.models.built_in:mlp",
    "table": "parallel_trainer.models.built_in:table",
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
    "dice": "parallel_trainer.objectives.spatial:dice_loss",
    "cosine_embedding": "parallel_trainer.objectives.losses:CosineEmbedding",
    "cox": "parallel_trainer.objectives.survival:Cox",
    "model": "parallel_trainer.objectives.losses:FromModel",
}

TRANSFORMS = {"flip_and_crop": "parallel_trainer.data.augment:FlipAndCrop"}


class MetricTraits(NamedTuple):
    """All that the rest of the package knows of a built-in metric."""

    reads: Literal["decisions", "ranking", "estimates", "tensors"]
    """What it depends on. One of tensors is called as a user's metric is, with outputs and targets."""
    tasks: tuple[str, ...]
    better: Literal["higher", "lower"]
    per_row: bool = False
    """It is a mean over rows, which workers compute shard by shard. The others need all the rows at once."""
    of_positive_class: bool = False
    """Of two classes it scores one, so `data.positive` changes it."""
    module: str = "metrics"
    """In `objectives`; it holds a function of the metric's name."""


_SINGLE_LABEL, _CLASSES, _VALUES = ("classification",), ("classification", "multilabel"), ("regression",)
METRIC_TRAITS = {
    "sensitivity": MetricTraits("decisions", _CLASSES, "higher", of_positive_class=True),
    "specificity": MetricTraits("decisions", _CLASSES, "higher", of_positive_class=True),
    "precision": MetricTraits("decisions", _CLASSES, "higher", of_positive_class=True),
    "f1": MetricTraits("decisions", _CLASSES, "higher", of_positive_class=True),
    "accuracy": MetricTraits("decisions", _CLASSES, "higher", per_row=True),
    "balanced_accuracy": MetricTraits("decisions", _SINGLE_LABEL, "higher"),
    "mcc": MetricTraits("decisions", _SINGLE_LABEL, "higher"),
    "roc_auc": MetricTraits("ranking", _CLASSES, "higher"),
    "average_precision": MetricTraits("ranking", _CLASSES, "higher", of_positive_class=True),
    "interpolated_map": MetricTraits("estimates", _CLASSES, "higher"),
    "top_k_error": MetricTraits("estimates", _SINGLE_LABEL, "lower", per_row=True),
    "brier": MetricTraits("estimates", _CLASSES, "lower", per_row=True),
    "log_loss": MetricTraits("estimates", _CLASSES, "lower", per_row=True),
    "rmse": MetricTraits("estimates", _VALUES, "lower"),
    "mae": MetricTraits("estimates", _VALUES, "lower", per_row=True),
    "r2": MetricTraits("estimates", _VALUES, "higher"),
    "dice": MetricTraits("tensors", _CLASSES + _VALUES, "higher", per_row=True, module="spatial"),
    "mpjpe": MetricTraits("tensors", _CLASSES + _VALUES, "lower", module="spatial"),
    "concordance": MetricTraits("tensors", _CLASSES + _VALUES, "higher", module="survival"),
}
METRICS = {name: f"parallel_trainer.objectives.{own.module}:{name}" for name, own in METRIC_TRAITS.items()}
LOWER_IS_BETTER = {name for name, own in METRIC_TRAITS.items() if own.better == "lower"}
PER_ROW_METRICS = {name for name, own in METRIC_TRAITS.items() if own.per_row}
ONE_CLASS_METRICS = {name for name, own in METRIC_TRAITS.items() if own.of_positive_class}
DECISION_METRICS = [name for name, own in METRIC_TRAITS.items() if own.reads == "decisions"]
RANKING_METRICS = {name for name, own in METRIC_TRAITS.items() if own.reads == "ranking"}
TASK_FREE_METRICS = {name for name, own in METRIC_TRAITS.items() if own.reads == "tensors"}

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

# How the names begin of values that are only logged, and of a loss's own parameters among the model's.
LOGGED = "log/"
OF_THE_LOSS = "loss/"

DIGITS = "builtin:digits"
CLIPS = "builtin:clips"
