"""The built-in metrics, as scikit-learn computes them."""

import numpy as np
from sklearn import metrics


def specificity(y, decided, sample_weight=None):
    matrices = metrics.multilabel_confusion_matrix(y, decided, sample_weight=sample_weight)
    each = matrices[:, 0, 0] / matrices[:, 0].sum(axis=1)
    return each[1] if len(each) == 2 else each.mean()


def log_loss_of_labels(y, p, sample_weight=None):
    return np.mean([metrics.log_loss(*pair, sample_weight=sample_weight) for pair in zip(y.T, p.T, strict=True)])


def references(task, width):
    """Return `f(truth, estimates, sample_weight)` for each metric."""
    if task == "regression":
        return {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    average, one_hot = {"average": "binary" if width == 2 else "macro"}, np.eye(width) if width > 2 else np.arange(2)

    def of_decisions(function, **options):
        return lambda y, p, **more: function(y, p > 0.5 if y.ndim == 2 else p.argmax(1), **options, **more)

    def of_scores(function):
        return lambda y, p, **more: function(y if y.ndim == 2 else one_hot[y], p[:, 1] if width == 2 else p, **more)

    shared = {
        "accuracy": of_decisions(metrics.accuracy_score),
        "f1": of_decisions(metrics.f1_score, **average),
        "sensitivity": of_decisions(metrics.recall_score, **average),
        "precision": of_decisions(metrics.precision_score, **average, zero_division=np.nan),
        "specificity": of_decisions(specificity),
        "roc_auc": of_scores(metrics.roc_auc_score),
        "average_precision": of_scores(metrics.average_precision_score),
    }
    if task == "multilabel":
        return shared | {"brier": metrics.mean_squared_error, "log_loss": log_loss_of_labels}
    return shared | {
        "balanced_accuracy": of_decisions(metrics.balanced_accuracy_score),
        "mcc": of_decisions(metrics.matthews_corrcoef),
        "brier": metrics.brier_score_loss,
        "log_loss": metrics.log_loss,
    }
