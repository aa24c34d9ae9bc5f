"""Every metric equals scikit-learn's, under any weights, as training and as the bootstrap call it."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from parallel_trainer.config.built_in import METRIC_TRAITS
from parallel_trainer.config.schema import Config, Metric
from parallel_trainer.data.targets import Targets
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.storage.results.bootstrap import scorer_of
from parallel_trainer.storage.results.held_out import Predicted
from parallel_trainer.training.fold.trial import Scoring
from parallel_trainer.training.passes.metrics import metric_values, shard_scores
from tests.support.lab import BASE, ROOT, blobs, part
from tests.support.reference_metrics import references

ROWS = 80
NOISY = np.where(np.arange(240) % 7 == 0, 3, np.arange(240) % 3)
TASKS = [("classification", 1), ("classification", 2), ("classification", 4), ("multilabel", 3)]
TASKS += [("regression", 1), ("regression", 2)]


def interpolated_map(y, p, sample_weight=None):
    """From its definition, one rank at a time."""
    weights, each = np.ones(len(y)) if sample_weight is None else sample_weight, []
    for truth, scores in zip((y if y.ndim == 2 else np.eye(p.shape[1])[y]).T, p.T, strict=True):
        order = [at for at in np.argsort(-scores, kind="stable") if weights[at]]
        precisions = [np.average(truth[order[:n]], weights=weights[order[:n]]) for n in range(1, len(order) + 1)]
        each.append(np.average([max(precisions[n:]) for n in range(len(order))], weights=(truth * weights)[order]))
    return np.mean(each)


def expectations(task, width):
    """Return each metric that applies, with `f(truth, estimates, sample_weight)`."""
    found = [(Metric(name=name), reference) for name, reference in references(task, width).items()]
    if task == "regression":
        return found

    def f1(average):
        return lambda y, p, **more: metrics.f1_score(
            y, p > 0.5 if y.ndim == 2 else p.argmax(1), average=average, **more
        )

    def top_2_error(y, p, **more):
        return 1 - metrics.top_k_accuracy_score(y, p, k=2, **more)

    found += [(Metric(name="f1", args={"average": own}, label=own), f1(own)) for own in ("macro", "micro", "weighted")]
    if task == "classification" and width > 2:
        found.append((Metric(name="top_k_error", args={"k": 2}), top_2_error))
    return [*found, (Metric(name="interpolated_map"), interpolated_map)]


def example(task, width):
    """Return outputs with many ties, the truth, and the outputs' meaning."""
    draw = np.random.default_rng(width)
    outputs = draw.normal(size=(ROWS, width)).round(1)
    noisy = outputs + draw.normal(size=(ROWS, width))
    if task == "regression":
        return outputs + 1e4, noisy + 1e4, outputs + 1e4
    if task == "multilabel":
        return outputs, (noisy > 0) * 1.0, expit(outputs)
    if width == 1:
        return outputs, (noisy[:, 0] > 0) * 1, expit(np.c_[-outputs, outputs])
    outputs = outputs[draw.integers(ROWS // 2, size=ROWS)] + np.arange(width) / 100  # whole rows tie, but no classes
    return outputs, (outputs + noisy).argmax(1), softmax(outputs, axis=1)


def scoring_of(task, truth, listed):
    loader = PartLoader(ROOT, tracks=False)
    functions = [(metric, loader.function(metric, "metrics")) for metric in listed]
    return Scoring(Config.model_validate(BASE), Targets(task, truth.shape[1:], 1), functions)


def in_training(task, listed, outputs, truth, weights=None):
    scoring = scoring_of(task, truth, listed)
    return metric_values(scoring, shard_scores(scoring, outputs, truth, len(truth), weights), outputs, truth, weights)


def test_every_built_in_metric_has_a_reference_in_each_of_its_tasks():
    checked = {(metric.name, task) for task, width in TASKS for metric, _ in expectations(task, max(2, width))}
    assert checked == {
        (name, task) for name, own in METRIC_TRAITS.items() if own.reads != "tensors" for task in own.tasks
    }


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("task", "width"), TASKS)
def test_every_metric_in_training_and_in_resamples(task, width, is_weighted):
    draw, (outputs, truth, estimates) = np.random.default_rng(0), example(task, width)
    weights, draws = draw.random(ROWS) if is_weighted else np.ones(ROWS), draw.integers(3, size=(3, ROWS)) * 1.0
    expected = expectations(task, estimates.shape[1])
    listed = [metric for metric, _ in expected]
    scoring = scoring_of(task, truth, listed)
    predicted = Predicted(np.arange(ROWS), np.ones(ROWS), None, truth, weights).with_outputs(outputs, scoring, None)
    resampled = scorer_of(predicted, scoring)(draws)
    trained = in_training(task, listed, outputs, truth, weights if is_weighted else None)
    for metric, reference in expected:
        plain = reference(truth, estimates, sample_weight=weights if is_weighted else None)
        assert trained[metric.title] == pytest.approx(plain, abs=1e-12), metric
        each = [reference(truth, estimates, sample_weight=weights * own) for own in draws]
        assert resampled[metric.title] == pytest.approx(each, abs=1e-12), metric


def test_a_missing_label_counts_for_nothing():
    outputs, truth, chances = example("multilabel", 3)
    truth[np.random.default_rng(0).random(truth.shape) < 0.2] = np.nan
    names = ["f1", "specificity", "roc_auc", "average_precision"]
    found = in_training("multilabel", [Metric(name=name) for name in names], outputs, truth)
    known = [(y[y >= 0].astype(int), np.c_[1 - p, p][y >= 0]) for y, p in zip(truth.T, chances.T, strict=True)]
    expected = {name: np.mean([references("classification", 2)[name](*pair) for pair in known]) for name in names}
    assert found == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("task", "name", "outputs", "truth", "weights"),
    [
        ("classification", "roc_auc", [1.0, 2.0], [1, 1], None),
        ("classification", "average_precision", [1.0, 2.0], [1, 1], None),
        ("classification", "roc_auc", [1.0, 2.0], [0, 1], [0.0, 1.0]),
        ("classification", "roc_auc", [1.0, np.nan, 2.0], [0, 1, 1], None),
        ("classification", "mcc", [1.0, 2.0], [0, 1], [0.0, 0.0]),
        ("classification", "balanced_accuracy", [1.0, 2.0], [-100, -100], None),
        ("regression", "r2", [1.0, 2.0, 3.0], [0.1, 0.1, 0.1], None),
    ],
)
def test_what_is_undefined_has_no_value(task, name, outputs, truth, weights):
    arrays = np.array(outputs), np.array(truth), weights and np.array(weights)
    assert in_training(task, [Metric(name=name)], *arrays) == {name: None}


def test_a_run_reports_the_metrics_of_its_saved_predictions_without_ignored_rows(lab):
    lab.data(x=blobs(240)["x"], y=NOISY)
    names = ["accuracy", "balanced_accuracy", "f1", "log_loss"]
    for ignored in (-100, 3):
        loss = {"name": "cross_entropy", "args": {"ignore_index": ignored}}
        done = lab.train(threads=2, settings={"metrics": names, "loss": loss})
        counts = done.predictions["targets"] != ignored
        truth, chances = (
            done.predictions["targets"][counts],
            softmax(done.predictions["outputs"][counts] * np.ones(1), 1),
        )
        for name in names if ignored < 0 else ["accuracy"]:
            expected = references("classification", 4)[name](truth, chances)
            assert done.fold["metrics"][name] == pytest.approx(expected, abs=1e-12)


def test_the_users_own_metric_can_name_values_and_choose_the_epoch(lab):
    metric = {"name": part("objectives:margins"), "better": "lower"}
    done = lab.train(
        settings={
            "split.inner": 0,
            "metrics": [metric],
            "train.epochs": 6,
            "evaluation": {"monitor": "margins/mean", "report": "best"},
        }
    )
    margins = [line["validation"]["margins/mean"] for line in done.history]
    assert done.fold["reported_epoch"] == 1 + np.argmin(margins) < 6
    top = np.sort(done.predictions["outputs"])
    assert done.fold["metrics"]["margins/mean"] == min(margins) == pytest.approx(np.mean(top[:, 2] - top[:, 1]))
