"""Metrics, weights, intervals and frozen layers mean what the user meant, in their corner cases too."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics

from parallel_trainer.analysis.intervals import estimates
from parallel_trainer.config.schema import Config, Metric
from parallel_trainer.data.targets import Targets
from parallel_trainer.objectives import metrics as built_in
from parallel_trainer.objectives.losses import CrossEntropy
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.storage.results.bootstrap import Resampler, scorer_of
from parallel_trainer.storage.results.held_out import Predicted
from parallel_trainer.training.fold.trial import Scoring
from tests.support.lab import blobs, part, read_h5
from tests.support.slow import one_in

X, Y = blobs().values()
QUICK = "--baselines", "none", "--no-importance", "--json"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("classes", [2, 4])
def test_decision_metrics_are_scikit_learns_whichever_classes_are_absent(classes):
    draw, average = np.random.default_rng(0), "binary" if classes == 2 else "macro"
    for _ in range(60):
        truth, decided = (draw.choice(draw.choice(classes, draw.integers(1, classes + 1)), 8) for _ in range(2))
        cases = built_in.Weighted(ScoredRows("classification", np.eye(classes)[decided], truth, w := draw.random(8)))
        ours = [
            getattr(built_in, name)(cases).item()
            for name in ("precision", "sensitivity", "f1", "balanced_accuracy", "mcc")
        ]
        theirs = metrics.precision_recall_fscore_support(truth, decided, average=average, sample_weight=w)[:3]
        others = [
            f(truth, decided, sample_weight=w) for f in (metrics.balanced_accuracy_score, metrics.matthews_corrcoef)
        ]
        assert ours == pytest.approx([*theirs, *others], abs=1e-7)


@pytest.mark.parametrize("name", one_in(2, ["mcc", "roc_auc", "sklearn.metrics:f1_score"]))
def test_a_metric_that_folds_cannot_define_ranks_trials_on_all_their_rows(lab, name):
    lab.data(**blobs(48, classes=2), subject=np.arange(48) % 4)
    lab.config({"data.groups": "subject", "split": {"kind": "leave_one_group_out"}})
    done = lab.sweep(settings={"grid": {"optimizer.lr": [1e-7, 0.1]}, "metrics": [{"name": name, "better": "higher"}]})
    kept, title = read_h5(done.run / "trial-2/out-of-fold.h5"), name.rpartition(":")[2]
    function = {"mcc": metrics.matthews_corrcoef, "roc_auc": metrics.roc_auc_score, "f1_score": metrics.f1_score}[title]
    right = function(kept["targets"], kept["probabilities"][:, 1] if name == "roc_auc" else kept["predictions"])
    assert done.json["ranking"][0]["trials"] == [2]
    assert done.json["ranking"][0]["mean"] == done.json["trials"][1]["mean"][title] == pytest.approx(right)
    assert "Pick another with --metric" in lab.command("compare", done.run, "--trial", 1, "--trial", 2, status=2).stderr


@pytest.mark.parametrize(
    ("labels", "event"),
    [
        (("disease", "healthy"), 0),
        (("Yes", "no"), 0),
        (("non-smoker", "smoker"), 1),
        ((-1, 1), 1),
        ((1, 2), None),
        (("cat", "dog"), None),
    ],
)
def test_the_positive_class_is_the_one_that_the_labels_mark_or_else_is_asked_for(lab, labels, event):
    lab.data(x=X, y=np.array(labels)[Y % 2])
    if event is None:
        assert "Set data.positive" in lab.refusal(settings={"metrics": ["sensitivity"]})
        run = lab.train().run
        assert "sensitivity" not in lab.command("assess", run, *QUICK).json["metrics"]
        assert (
            "data.positive"
            in lab.command("predict", run, "data.npz", "--output", "p.csv", "--threshold", 0.3, status=2).stderr
        )
        assert lab.command("assess", run, *QUICK, "--set", f"data.positive={labels[0]}").json["positive"] == labels[0]
    else:
        done = lab.train(settings={"metrics": ["sensitivity"]})
        truth, decided = done.predictions["targets"], done.predictions["outputs"].argmax(1)
        assert done.fold["metrics"]["sensitivity"] == pytest.approx(
            metrics.recall_score(truth, decided, pos_label=event)
        )


@pytest.mark.parametrize("form", ["floats", "a column", "text", "a Dataset"])
def test_torchs_binary_loss_just_works(lab, form):
    y = {"a column": (Y % 2.0)[:, None], "text": np.array(["no", "yes"])[Y % 2]}.get(form, Y % 2.0)
    lab.data(x=X, y=y)
    lab.write("rows.py", "import numpy\ndef rows(): return list(zip(*numpy.load('data.npz').values()))\n")
    lab.config({"metrics": ["roc_auc"]} | ({"data": {"dataset": "rows.py:rows"}} if form == "a Dataset" else {}))
    done, ours = (lab.train(settings={"loss": loss}) for loss in ("torch.nn:BCEWithLogitsLoss", "binary_cross_entropy"))
    assert done.fold["metrics"] == pytest.approx(ours.fold["metrics"], abs=1e-5)


@pytest.mark.parametrize("batch_size", [8, 200])
def test_a_row_counts_by_its_weight_whatever_the_batch_size(lab, batch_size):
    rare = np.arange(400) % 40 == 0
    lab.data(x=np.zeros((400, 1)), y=rare, w=np.where(rare, 39.0, 1.0))
    train = {"epochs": 8 if batch_size == 8 else 60, "batch_size": batch_size}
    model = {"name": "mlp", "args": {"hidden": []}}
    lab.config({"model": model, "data.weights": "w", "split.folds": 2, "train": train, "schedule": "cosine"})
    logits = lab.train(settings={"optimizer": {"name": "sgd", "lr": 0.002 * batch_size + 0.05}}).predictions["outputs"]
    assert torch.tensor(logits[0]).softmax(0)[1] == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("loss", ["binary_cross_entropy", "torch.nn:BCEWithLogitsLoss"])
def test_a_binary_loss_weighs_the_positive_class_though_it_sorts_first(lab, loss):
    lab.config({"model": "mlp", "loss": {"name": loss, "args": {"pos_weight": 5}}, "metrics": ["sensitivity"]})
    lab.data(x=X, y=(Y == 0) * 1)
    as_numbers = lab.train()
    lab.data(x=X, y=np.where(Y == 0, "cancer", "healthy"))
    assert lab.train().fold["fingerprint"] == as_numbers.fold["fingerprint"]


def test_runs_with_missing_labels_are_compared(lab):
    lab.data(x=X, y=np.where(X[:, 2:4] > 1.5, np.nan, X[:, :2] > 0))
    lab.config({"model": "mlp", "data.task": "multilabel", "train.epochs": 1})
    run = lab.sweep(settings={"grid": {"optimizer.lr": [1e-6, 0.1]}}).run
    assert lab.command("compare", run, "--trial", 1, "--trial", 2, "--json").json["difference"] != 0


def test_weights_reach_every_metric_or_it_is_refused(lab):
    lab.data(x=X, y=Y, w=1.0 + np.arange(96) % 7)
    hits = "(z.argmax(1) == y).double()"
    told = f"def told(z, y, sample_weight): return {hits} @ sample_weight / sample_weight.sum()"
    lab.write("own.py", f"def plain(z, y): return {hits}.mean()\n{told}\n")
    lab.config({"data.weights": "w", "metrics": ["accuracy", "own.py:told", "sklearn.metrics:accuracy_score"]})
    done = lab.train()
    kept = done.predictions
    right = metrics.accuracy_score(kept["targets"], kept["outputs"].argmax(1), sample_weight=kept["weights"])
    assert list(done.fold["metrics"].values())[1:] == pytest.approx([right] * 3)
    assert "plain cannot take data.weights" in lab.refusal(settings={"metrics": ["own.py:plain"]})
    assert "one number for many rows" in lab.refusal(settings={"metrics": [{"name": "own.py:plain", "per_row": True}]})


@pytest.mark.parametrize("found", [10, 7, 0])
def test_the_interval_of_a_rare_class_is_near_the_exact_one(found):
    truth, rows = (np.arange(200) < 10).astype(int), np.arange(200)
    chances = np.where(rows < found, 0.9, np.where(rows % 50 == 49, 0.8, 0.1))
    config = Config(data={"path": "x"}, model="mlp", metrics=["sensitivity"])
    scoring = Scoring(config, Targets("classification", (), 2, (0, 1)), [(config.metrics[0], built_in.sensitivity)])
    predicted = Predicted(rows, rows % 5, chances, truth, np.ones(200)).with_outputs(chances, scoring, "probabilities")
    own = estimates(Resampler(rows, None, 200), [predicted], lambda own: scorer_of(own, scoring))["sensitivity"]
    assert (own.low, own.high) == pytest.approx(tuple(stats.binomtest(found, 10).proportion_ci()), abs=0.08)


def test_the_interval_of_average_precision_holds_with_two_positives_in_a_fold():
    draw, rows, config = np.random.default_rng(0), np.arange(400), Config(data={"path": "x"}, model="mlp")
    metric = Metric(name="average_precision")
    scoring = Scoring(config, Targets("classification", (), 2, (0, 1)), [(metric, built_in.average_precision)])
    truth, covered = (rows % 40 == 0).astype(int), 0
    right = metrics.average_precision_score(many := np.tile(truth, 500), many + draw.normal(size=len(many)))
    for _ in range(20):
        own = Predicted(rows, rows // 80, None, truth, np.ones(400))
        own = own.with_outputs((truth + draw.normal(size=400))[:, None], scoring, None)
        found = estimates(Resampler(rows, None, 10**6), [own], lambda own: scorer_of(own, scoring))[metric.name]
        covered += found.low <= right <= found.high
    assert covered >= 19


def test_assess_says_what_sweep_printed_and_how_far_probabilities_are_off(lab):
    lab.data(x=X, y=Y == 0)
    loss = {"name": "cross_entropy", "args": {"weight": [1, 9]}}
    done = lab.sweep(settings={"metrics": ["accuracy", "mcc"], "loss": loss})
    said = " ".join(lab.command("assess", done.run, *QUICK[:-1]).stdout.split())
    chance = read_h5(done.run / "trial-1/out-of-fold.h5")["probabilities"][:, 1].mean()
    assert f"is {chance:.4f} on average, and the observed share 0.3333" in said
    assert f"mcc over the folds, as sweep prints it, is {done.json['trials'][0]['mean']['mcc']:.4f}" in said


@pytest.mark.parametrize(
    ("settings", "batches"),
    [
        ({"model.frozen": ["body"]}, 0),
        ({"model.frozen": ["body"], "model.frozen_statistics": False}, 8),
        ({"layers": [{"name": "body", "train_from_epoch": 2}]}, 4),
        ({"model.args.frozen": True}, 8),
        ({"model.args.frozen": True, "model.frozen_statistics": True}, 0),
    ],
    ids=str,
)
def test_frozen_layers_keep_their_statistics_until_they_are_trained(lab, settings, batches):
    lab.config({"model": {"name": part("traps:Backbone")}} | settings)
    weights = (lab.check_promise() if "layers" in settings else lab.train()).weights
    assert [weights[f"body.{at}.num_batches_tracked"] for at in (1, 2)] == [batches] * 2
    assert weights["body.1.running_mean"].any() == bool(batches)


@pytest.mark.parametrize("classes", [3, 40])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("odd", ["", "class weights", "row weights", "class weights, row weights", "an ignored row"])
def test_the_built_in_cross_entropy_has_torchs_value_and_gradient(classes, smoothing, odd):
    draw = torch.Generator().manual_seed(0)
    output = (30 * torch.randn(9, classes, generator=draw, dtype=torch.float64)).requires_grad_()
    target = torch.randint(classes, (9,), generator=draw)
    target[4] = -100 if "ignored" in odd else target[4]
    weight = torch.arange(classes, dtype=torch.float64) if "class" in odd else None
    rows = torch.rand(9, generator=draw, dtype=torch.float64) if "row weights" in odd else None
    found, _ = CrossEntropy(None if weight is None else weight.tolist(), label_smoothing=smoothing)(
        output, target, rows
    )
    each = torch.nn.functional.cross_entropy(output, target, weight, reduction="none", label_smoothing=smoothing)
    expected = (each if rows is None else each * rows).sum()
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, output)) for loss in (found, expected)))
