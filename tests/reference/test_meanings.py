"""Outputs, labels, arguments and other libraries' conventions mean here what they mean there."""

import functools

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from sklearn import metrics

from parallel_trainer.objectives.conventions import as_metric
from parallel_trainer.support.errors import InputError
from tests.support.lab import blobs, part, read_h5
from tests.support.parts import traps
from tests.support.plain_loop import IN_ORDER, batches_of, distance, plain_loop, start_of

X, Y = blobs()["x"], blobs()["y"]
CROSS_ENTROPY = torch.nn.functional.cross_entropy


def ending_in(end, outputs):
    return {"name": part("traps:ending_in"), "args": {"end": end, "outputs": outputs}}


def test_a_sigmoid_is_not_applied_twice(lab):
    lab.data(x=X, y=Y == 0)
    lab.config({"model": ending_in("sigmoid", 1), "loss": part("traps:bce"), "metrics": ["accuracy", "log_loss"]})
    done = lab.train()
    chances, truth = done.predictions["outputs"], done.predictions["targets"]
    assert done.fold["metrics"]["accuracy"] == metrics.accuracy_score(truth, chances > 0.5)
    assert done.fold["metrics"]["log_loss"] == pytest.approx(metrics.log_loss(truth, chances), rel=1e-5)
    lab.command("predict", done.run, "data.npz", "--output", "p.h5")
    np.testing.assert_allclose(read_h5(lab.path / "p.h5")["probabilities"][done.predictions["rows"], 1], chances, 1e-5)
    assert "cannot be" in lab.refusal(settings={"model.returns": "log_probabilities"})


def test_a_regression_loss_gets_the_scores_themselves(lab):
    lab.data(x=X, y=40 + 10 * (np.arange(96) % 5))
    lab.config({"model": ending_in("nothing", 1), "loss": "torch.nn:SmoothL1Loss"})
    assert set(lab.train().predictions["targets"]) == {40, 50, 60, 70, 80}


def test_the_positive_class_is_named_and_can_be_chosen(lab):
    lab.data(x=X, y=np.where(Y == 0, "bad", "good"))
    lab.config({"metrics": ["f1", "average_precision", "sklearn.metrics:recall_score"]})
    assert "Set data.positive to the event of interest: 'bad' or 'good'" in lab.refusal()
    done = lab.train(settings={"data.positive": "bad"})
    logits, is_bad = done.predictions["outputs"], done.predictions["targets"] == 0
    margin = logits[:, 0] - logits[:, 1]
    expected = [metrics.f1_score(is_bad, margin > 0), metrics.average_precision_score(is_bad, margin)]
    assert list(done.fold["metrics"].values())[1:] == pytest.approx(
        [*expected, metrics.recall_score(is_bad, margin > 0)]
    )
    assert done.json["warnings"] == []
    assert "the classes are bad, good" in lab.refusal(settings={"data.positive": "ugly"})


def test_scikit_learns_metrics_get_the_truth_first(lab):
    lab.data(x=X, y=X[:, 0] + 9)
    lab.config({"metrics": ["sklearn.metrics:r2_score", "sklearn.metrics:mean_absolute_percentage_error"]})
    done = lab.train()
    for name, value in list(done.fold["metrics"].items())[1:]:
        assert value == pytest.approx(getattr(metrics, name)(done.predictions["targets"], done.predictions["outputs"]))


def test_scikit_learns_metrics_are_known_by_their_module_also_through_partial():
    outputs, targets = np.array([1.0, 2.0, 4.0]), np.array([2.0, 2.0, 3.0])
    pinball = as_metric(functools.partial(metrics.mean_pinball_loss, alpha=0.9), "pinball", "metrics.0")
    assert pinball(outputs, 2 * targets) == metrics.mean_pinball_loss(2 * targets, outputs, alpha=0.9)
    assert as_metric(metrics.silhouette_score, "silhouette", "metrics.0") is metrics.silhouette_score


@pytest.mark.parametrize(
    "names", ["y, y_hat", "y, yhat", "y_true, y_pred", "target, output", "labels, logits", "gt_mask, pred_mask", "t, p"]
)
def test_names_that_say_the_target_is_first_are_refused(names):
    with pytest.raises(InputError, match=rf"own takes \({names}\), but .* \(output, target\)"):
        as_metric(eval(f"lambda {names}: 0"), "own", "metrics.0")


@pytest.mark.parametrize(
    "names", ["y_hat, y", "input, target", "y, t", "x, y", "a, b", "pred_labels, labels", "y, target_probs", "*pair"]
)
def test_any_other_function_is_called_as_it_is(names):
    function = eval(f"lambda {names}: 0")
    assert as_metric(function, "own", "metrics.0") is function


def test_a_loss_that_takes_the_target_first_is_refused_before_training(lab):
    lab.write("own.py", "import torch\nclass Loss(torch.nn.Module):\n    def forward(self, y, y_hat): ...\n")
    assert "Change its parameters to (y_hat, y)" in lab.refusal(settings={"loss": "own.py:Loss"})


@pytest.mark.parametrize("has_missing", [False, True])
def test_a_datasets_task_follows_all_its_items_and_missing_labels_do_not_count(lab, has_missing):
    dataset = {"name": part("traps:Tagged"), "args": {"gaps": has_missing}}
    lab.config({"data": {"dataset": dataset}, "loss": part("traps:masked_bce"), "metrics": ["roc_auc"]})
    done = lab.train()
    columns = zip(done.predictions["targets"].T, done.predictions["outputs"].T, strict=True)
    areas = [metrics.roc_auc_score(truth[~np.isnan(truth)], scores[~np.isnan(truth)]) for truth, scores in columns]
    assert done.fold["metrics"]["roc_auc"] == pytest.approx(np.mean(areas))


def test_a_datasets_classes_are_numbered_as_its_items_number_them(lab):
    labels = ["normal", "cancer"] * 48
    pd.DataFrame({"y": labels}).to_csv(lab.path / "index.csv", index=False)
    lab.config({"data": {"dataset": part("traps:Diagnoses"), "path": "index.csv"}, "optimizer.lr": 0.1})
    table = pd.read_csv(lab.sweep().run / "trial-1/out-of-fold.csv").sort_values("row")
    assert table["target"].tolist() == table["prediction"].tolist() == labels


def test_a_compiled_batch_norm_keeps_the_plain_ones_statistics_and_takes_its_weights(lab):
    save_file(traps.normed().state_dict(), lab.path / "start.safetensors")
    lab.config({"model": part("traps:normed"), "warm_start": {"path": "start.safetensors"}, "train.epochs": 1})
    plain = lab.train().weights
    compiled = lab.train(settings={"model": {"name": part("traps:normed"), "args": {"compiled": True}}}).weights
    for name in ("1.running_mean", "1.running_var", "2.weight"):
        np.testing.assert_allclose(compiled[f"_orig_mod.{name}"], plain[name], atol=2e-2, rtol=1e-3)


def test_a_module_in_eval_mode_keeps_its_statistics(lab):
    lab.config({"model": {"name": part("traps:Distilled"), "frozen": ["teacher"], "eval_mode": ["teacher"]}})
    done = lab.train()
    assert done.weights["teacher.1.running_mean"].tolist() == [0, 0, 0]
    assert done.json["warnings"] == []


def test_one_cycle_steps_with_each_batch(lab):
    args = {"max_lr": 0.1, "epochs": 2, "steps_per_epoch": 4}
    lab.config({"schedule": {"name": "torch.optim.lr_scheduler:OneCycleLR", "args": args}})
    optimizer, rates = torch.optim.Adam([torch.zeros(1)]), []
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, **args)
    for _ in range(8):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert [line["lr"] for line in lab.train().history] == pytest.approx([rates[3], rates[7]])


def test_a_scheduler_is_known_by_its_class(lab):
    args = {"patience": 0, "threshold": 0.99, "factor": 0.5}
    lab.config({"schedule": {"name": part("traps:OwnPlateau"), "args": args}, "train.epochs": 3})
    done = lab.train()
    assert [line["lr"] for line in done.history] == [0.01, 0.01, 0.005]
    assert not done.fold["optimistic"] and len(read_h5(done.run / "splits.h5")["fold-1"]["inner"]) == 10


def test_an_optimizer_is_put_in_the_mode_that_it_asks_for(lab):
    lab.config({"model": part("traps:Base"), "optimizer": {"name": part("traps:TwoModes"), "lr": 0.1}, **IN_ORDER})
    done, model = lab.train(), start_of(lab, traps.Base())
    (optimizer := traps.TwoModes(model.parameters(), 0.1)).train()
    plain_loop(model, optimizer, CROSS_ENTROPY, batches_of(done))
    optimizer.eval()
    assert distance(done, model) < 1e-12


def test_sparse_adam_moves_only_the_rows_that_a_batch_has(lab):
    lab.data(x=np.arange(96 * 2).reshape(96, 2) % 41, y=Y)
    lab.config({"model": part("traps:bag"), "optimizer": {"name": "torch.optim:SparseAdam", "lr": 0.1}, **IN_ORDER})
    done, model = lab.train(), start_of(lab, traps.bag())
    optimizer = torch.optim.SparseAdam(model.parameters(), 0.1)
    for x, y in batches_of(done) * 2:
        optimizer.zero_grad()
        CROSS_ENTROPY(model(x), y).backward()
        optimizer.step()
    assert distance(done, model) < 1e-9


def test_the_last_epoch_is_a_candidate_for_best(lab):
    lab.config({"train.epochs": 3, "evaluation.report": "best"})
    every, sparse = lab.train().fold, lab.train(settings={"evaluation.every": 2}).fold
    assert sparse["reported_epoch"] == every["reported_epoch"] == 3
    assert sparse["fingerprint"] == every["fingerprint"]


def test_a_warm_start_that_has_seen_the_held_out_rows_is_refused_or_named(lab):
    first = lab.train(out="first")
    lab.data(x=X, y=np.random.default_rng(0).permutation(Y))  # other labels, and so other stratified folds
    assert "The warm start was trained on" in lab.refusal(settings={"warm_start": {"path": "first"}})
    done = lab.train(settings={"warm_start": {"path": "first"}, "split.allow_overlap": True})
    seen = np.intersect1d(read_h5(first.run / "splits.h5")["fold-1"]["train"], done.predictions["rows"])
    assert f"trained on {len(seen)} of the 32 rows that fold 1 holds out" in done.json["warnings"][0]


@pytest.mark.parametrize("length", [4, 6])
def test_a_taggers_classes_may_lie_last_even_if_they_are_as_many_as_its_tokens(lab, length):
    tokens = np.random.default_rng(0).integers(7, size=(96, length))
    lab.data(x=tokens, y=tokens % 4)
    lab.config({"model": part("traps:tagger"), "loss": part("traps:tag_loss"), "data.task": "classification"})
    done = lab.train()
    tags, rows = done.predictions["outputs"].argmax(-1), done.predictions["rows"]
    assert done.json["warnings"] == []
    assert done.fold["metrics"]["accuracy"] == pytest.approx(np.mean(tags == tokens[rows] % 4))
    lab.command("predict", done.run, "data.npz", "--output", "p.h5")
    np.testing.assert_array_equal(read_h5(lab.path / "p.h5")["predictions"][rows], tags)
