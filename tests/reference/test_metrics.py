"""Every metric equals scikit-learn's on the saved predictions."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from tests.support.lab import blobs, part


def scored(lab, targets, names, **settings):
    lab.data(x=blobs(240)["x"], y=targets)
    done = lab.train(threads=2, settings={"metrics": names, **settings})
    figures = done.fold["metrics"]
    del figures["loss"]
    return figures, done.predictions["outputs"].astype(np.float64), done.predictions["targets"]


NOISY = np.where(np.arange(240) % 7 == 0, 3, np.arange(240) % 3)
FOR_CLASSES = ["accuracy", "balanced_accuracy", "f1", "roc_auc", "average_precision", "log_loss"]


def test_several_classes(lab):
    more = [{"name": "top_k_error", "args": {"k": 2}}, {"name": "f1", "args": {"average": "weighted"}, "label": "f1w"}]
    figures, outputs, truth = scored(lab, NOISY, FOR_CLASSES + more)
    chances, decided = softmax(outputs, axis=1), outputs.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(truth, decided),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, decided),
        "f1": metrics.f1_score(truth, decided, average="macro"),
        "f1w": metrics.f1_score(truth, decided, average="weighted"),
        "roc_auc": metrics.roc_auc_score(truth, chances, multi_class="ovr"),
        "average_precision": metrics.average_precision_score(truth, chances),
        "log_loss": metrics.log_loss(truth, chances),
        "top_k_error": 1 - metrics.top_k_accuracy_score(truth, chances, k=2),
    }
    assert figures == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy"])
def test_two_classes(lab, loss):
    figures, outputs, truth = scored(lab, NOISY % 2, FOR_CLASSES, loss=loss)
    rng = softmax(outputs, axis=1)[:, 1] if loss == "cross_entropy" else expit(outputs[:, 0])
    expected = {
        "accuracy": metrics.accuracy_score(truth, rng > 0.5),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, rng > 0.5),
        "f1": metrics.f1_score(truth, rng > 0.5),
        "roc_auc": metrics.roc_auc_score(truth, rng),
        "average_precision": metrics.average_precision_score(truth, rng),
        "log_loss": metrics.log_loss(truth, rng),
    }
    assert figures == pytest.approx(expected, abs=1e-12)


def test_several_labels(lab):
    figures, outputs, truth = scored(
        lab, blobs(240)["x"][:, :3] > 0, ["accuracy", "f1", "roc_auc", "average_precision", "log_loss"]
    )
    expected = {
        "accuracy": metrics.accuracy_score(truth, outputs > 0),
        "f1": metrics.f1_score(truth, outputs > 0, average="macro"),
        "roc_auc": metrics.roc_auc_score(truth, outputs),
        "average_precision": metrics.average_precision_score(truth, outputs),
        "log_loss": metrics.log_loss(truth.ravel(), expit(outputs).ravel()),
    }
    assert figures == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("columns", [0, slice(0, 2)])
def test_regression(lab, columns):
    figures, outputs, truth = scored(lab, blobs(240)["x"][:, columns] * 2, ["rmse", "mae", "r2"])
    truth = truth.astype(np.float64)
    expected = {
        "rmse": metrics.root_mean_squared_error(truth, outputs),
        "mae": metrics.mean_absolute_error(truth, outputs),
        "r2": metrics.r2_score(truth, outputs),
    }
    assert figures == pytest.approx(expected, abs=1e-12)


def test_ignored_rows_are_not_scored(lab):
    loss = {"name": "cross_entropy", "args": {"ignore_index": 3}}
    figures, outputs, truth = scored(lab, NOISY, ["accuracy"], loss=loss)
    assert figures["accuracy"] == metrics.accuracy_score(truth[truth != 3], outputs[truth != 3].argmax(1))


def test_the_users_own_metric_can_name_figures_and_choose_the_epoch(lab):
    metric = {"name": part("objectives:margins"), "better": "lower"}
    done = lab.train(
        settings={"metrics": [metric], "train.epochs": 6, "evaluation": {"monitor": "margins/mean", "report": "best"}}
    )
    margins = [line["validation"]["margins/mean"] for line in done.history]
    assert done.fold["reported_epoch"] == 1 + np.argmin(margins) < 6
    top = np.sort(done.predictions["outputs"])
    assert done.fold["metrics"]["margins/mean"] == min(margins) == pytest.approx(np.mean(top[:, 2] - top[:, 1]))
