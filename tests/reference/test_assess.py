"""Each value of `assess`, computed again with scikit-learn and SciPy from the run's own files."""

import runpy

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import parallel_trainer.analysis.report  # noqa: F401  # so that each command need not import it
from parallel_trainer.objectives.counts import Goal
from parallel_trainer.support.seeds import Purpose, generator_for
from tests.support.cases import COX, SURVIVAL
from tests.support.lab import Lab, blobs, read_h5
from tests.support.reference_metrics import references
from tests.support.slow import slow
from tests.support.tables import VISITS, visits, weighted_preprocessing

QUICK = "--no-importance", "--baselines", "none"


def resamples(units):
    """Yield how often each row is drawn, given the number of its unit."""
    generator, count = np.random.default_rng(0), units.max() + 1
    for _ in range(1000):
        yield np.bincount(generator.integers(count, size=count), minlength=count)[units]


def interval(values, units):
    tail = stats.norm.cdf(stats.t.ppf(0.025, units - 1) * np.sqrt(units / (units - 1)))
    return np.quantile(values, [tail, 1 - tail]).tolist()


def values_of(estimates):
    return {name: own["value"] for name, own in estimates.items()}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A binary run on a table with groups, weights, categories and missing values: its assessment, and its rows."""
    with Lab(tmp_path_factory.mktemp("study")) as lab:
        (table := visits()).to_csv(lab.path / "visits.csv", index=False)
        lab.config(VISITS)
        run = lab.sweep().run
        found = lab.command(
            "assess", run, "--json", "--threshold", "sensitivity=0.8", "--by", "site", "--by", "age"
        ).json
        kept = read_h5(run / "trial-1/out-of-fold.h5")
        yield lab, found, table.assign(y=kept["targets"], p=kept["probabilities"][:, 1], fold=kept["folds"])


def scored(name, rows, column="p"):
    if name in ("roc_auc", "average_precision") and rows.fold.nunique() > 1:
        return np.mean([scored(name, own, column) for _, own in rows.groupby("fold")])
    both = np.stack([1 - rows[column], rows[column]], axis=1)
    return references("classification", 2)[name](rows.y.to_numpy(), both, sample_weight=rows.weight)


def test_intervals_resample_whole_groups_under_the_rows_weights(study):
    lab, found, rows = study
    assert values_of(found["metrics"]) == pytest.approx(
        {name: scored(name, rows) for name in references("classification", 2)}
    )
    right = ((rows.p > 0.5) == rows.y).to_numpy()
    each = [np.average(right, weights=rows.weight.to_numpy() * drawn) for drawn in resamples(rows.patient.to_numpy())]
    (low, high), own = interval(each, 60), found["metrics"]["accuracy"]
    assert low - 0.012 < own["low"] < low < high < own["high"] < high + 0.012  # by the one more case of each class
    assert (found["resampled"], found["score"]["method"]) == ("groups", "cross-validation")
    assert lab.command("assess", "run1", "--json", *QUICK).json["metrics"] == found["metrics"]


@pytest.mark.parametrize(
    ("name", "estimator"),
    [("constant", DummyClassifier()), ("linear", LogisticRegression()), ("boosting", HistGradientBoostingClassifier())],
)
def test_baselines_are_fitted_within_each_fold_and_get_the_corrected_test(study, name, estimator):
    _, found, rows = study
    rows, differences = rows.assign(other=0.0), []
    for fold in range(1, 5):
        train, is_held_out = rows[rows.fold != fold], rows.fold == fold
        numbers = weighted_preprocessing(rows[["age", "dose", "noise"]], train.index, train.weight)
        features = np.hstack([numbers, OneHotEncoder(sparse_output=False).fit_transform(rows[["site"]])])
        estimator.fit(features[~is_held_out], train.y, sample_weight=train.weight)
        rows.loc[is_held_out, "other"] = estimator.predict_proba(features[is_held_out])[:, 1]
        differences.append(scored("roc_auc", rows[is_held_out]) - scored("roc_auc", rows[is_held_out], "other"))
    own, t = found["baselines"][name], np.mean(differences) / np.sqrt((1 / 4 + 1 / 3) * np.var(differences, ddof=1))
    for metric in ("roc_auc", "log_loss", "accuracy"):
        assert own["metrics"][metric]["value"] == pytest.approx(scored(metric, rows, "other"), abs=1e-4)
    assert (own["difference"]["value"], own["p"]) == pytest.approx(
        (np.mean(differences), 2 * stats.t.sf(abs(t), 3)), abs=1e-3
    )
    assert own["verdict"].startswith("The network beats" if own["p"] < 0.05 and t > 0 else "The network does not beat")


def test_curves_calibration_and_metrics_by_class(study):
    _, found, rows = study
    alarms, hits, _ = metrics.roc_curve(rows.y, rows.p, sample_weight=rows.weight)
    precision, recall, _ = metrics.precision_recall_curve(rows.y, rows.p, sample_weight=rows.weight)
    for name, line in (("roc", [alarms, hits]), ("precision_recall", [recall, precision])):
        np.testing.assert_allclose(list(found["curves"][name]["yes"].values()), line)
    repeated = rows.loc[rows.index.repeat(rows.weight)]
    bins = [[own[key] for own in found["calibration"]["bins"]] for key in ("observed", "predicted")]
    np.testing.assert_allclose(bins, calibration_curve(repeated.y, repeated.p, n_bins=10))
    odds, signs = special.logit(repeated.p.to_numpy()), 2 * repeated.y.to_numpy() - 1
    line = optimize.minimize(lambda line: -special.log_expit(signs * (line[0] * odds + line[1])).mean(), [1, 0]).x
    assert [found["calibration"][key] for key in ("slope", "intercept")] == pytest.approx(line, abs=1e-2)
    flipped = rows.assign(y=1 - rows.y, p=1 - rows.p)
    expected = {name: scored(name, flipped) for name in ("sensitivity", "specificity", "precision", "f1", "roc_auc")}
    assert values_of(found["classes"]["no"]) == pytest.approx(expected | {"rows": flipped.y.sum()})


def test_a_threshold_is_scored_on_other_folds_and_carried_by_predict_and_export(study):
    lab, found, rows = study

    def chosen(own):
        _, hits, thresholds = metrics.roc_curve(own.y, own.p, sample_weight=own.weight, drop_intermediate=False)
        return thresholds[np.argmax(hits >= 0.8)]

    limits = {fold: chosen(rows[rows.fold != fold]) for fold in range(1, 5)}
    rows = rows.assign(decided=(rows.p >= rows.fold.map(limits)) * 1.0)
    threshold = found["threshold"]
    assert threshold["value"] == chosen(rows)
    assert values_of(threshold["metrics"]) == pytest.approx(
        {name: scored(name, rows, "decided") for name in threshold["metrics"]}
    )
    lab.command("predict", "run1", "visits.csv", "--output", "new.csv", "--threshold", "sensitivity=0.8")
    new = pd.read_csv(lab.path / "new.csv")
    assert ((new.prediction == "yes") == (new.probability_yes >= chosen(rows))).all()
    assert ((new.prediction == "yes") != (new.probability_yes > 0.5)).any()
    lab.command("export", "run1", "--output", "exported", "--threshold", "sensitivity=0.8")
    labels, _ = runpy.run_path(str(lab.path / "exported/load.py"))["predict"](rows)
    assert labels.tolist() == new.prediction.tolist()


@pytest.mark.parametrize("goal", ["f1", "specificity=0.9", "precision=0.75"])
def test_the_other_goals_get_the_best_threshold_that_meets_them(study, goal):
    rows, (name, _, level) = study[2][:80], goal.partition("=")
    each = {p: scored(name, rows.assign(p=(rows.p >= p) * 1.0)) for p in rows.p}
    expected = min(p for p in each if each[p] >= float(level)) if level else max(each, key=each.get)
    assert Goal.parse(goal).choose(rows.p.to_numpy(), rows.y.to_numpy() == 1, rows.weight.to_numpy()) == expected


def test_subgroups_importance_and_the_worst_mistakes(study):
    lab, found, rows = study
    by_site = {site: scored("roc_auc", own) for site, own in rows.groupby("site")}
    assert {site: own["roc_auc"]["value"] for site, own in found["subgroups"]["site"].items()} == pytest.approx(by_site)
    by_age = [own["rows"]["value"] for own in found["subgroups"]["age"].values()]
    assert by_age == [*pd.qcut(rows.age, 4).value_counts(sort=False), rows.age.isna().sum()]
    wrong = rows[(rows.p > 0.5) != rows.y]
    assert [own["id"] for own in found["mistakes"]] == wrong.visit[
        (wrong.p - wrong.y).abs().nlargest(10).index
    ].tolist()
    copies = []
    for repeat in range(5):
        copies.append(shuffled := rows.copy())
        for fold, own in rows.groupby("fold"):
            order = generator_for(0, Purpose.IMPORTANCE, fold, repeat).permutation(len(own))
            shuffled.loc[own.index, "dose"] = own.dose.to_numpy()[order]
    (joined := pd.concat(copies, keys=range(5))).to_csv(lab.path / "shuffled.csv", index=False)
    for fold in range(1, 5):
        lab.command("predict", "run1", "shuffled.csv", "--fold", fold, "--output", "shuffled.h5")
        joined["p"] = np.where(joined.fold == fold, read_h5(lab.path / "shuffled.h5")["probabilities"][:, 1], joined.p)
    lost = [scored("roc_auc", rows) - scored("roc_auc", joined.loc[repeat]) for repeat in range(5)]
    assert next(iter(found["importance"].items())) == (
        "dose",
        pytest.approx({"mean": np.mean(lost), "std": np.std(lost, ddof=1)}, abs=1e-4),
    )
    assert found["importance"].keys() == {"age", "dose", "noise", "site"}


def test_rows_are_ranked_within_folds_unless_one_lacks_a_class(lab):
    draw, sites = np.random.default_rng(0), np.arange(96) // 24
    y = (np.arange(96) % 24 < 4 + 5 * sites) * 1
    lab.data(x=draw.normal(size=(96, 6)) + y[:, None] / 2, y=y, site=sites)
    lab.config({"data.groups": "site", "split.folds": 4, "metrics": ["roc_auc"]})
    words, done = ["--json", "--no-importance", "--baselines", "constant"], lab.sweep()
    found = lab.command("assess", done.run, *words).json
    by_site = {sites[read_h5(lab.path / own["predictions"])["rows"][0]]: own["metrics"] for own in done.json["folds"]}
    each = np.array([by_site[site]["roc_auc"] for site in range(4)])
    drawn = [np.average(each, weights=counts) for counts in resamples(np.arange(4))]
    assert list(found["metrics"]["roc_auc"].values()) == pytest.approx([each.mean(), *interval(drawn, 4)], abs=0.04)
    assert found["metrics"]["roc_auc"]["value"] == pytest.approx(each.mean())
    assert found["baselines"]["constant"]["metrics"]["roc_auc"]["value"] == pytest.approx(0.5)
    lab.data(x=draw.normal(size=(96, 6)), y=(y := y * (sites > 0)), site=sites)
    found = lab.command("assess", (run := lab.sweep().run), *words).json
    chances = read_h5(run / "trial-1/out-of-fold.h5")["probabilities"][:, 1]
    assert found["score"]["value"] == pytest.approx(metrics.roc_auc_score(y, chances))
    assert any("rank the rows of all folds together" in warning for warning in found["warnings"])


def test_a_regression_is_averaged_over_seeds_and_repeats_and_takes_the_users_metric(lab):
    x = blobs()["x"].astype(np.float64)
    lab.data(x=x, y=(y := x[:, 0] - x[:, 1] ** 2))
    lab.write("own.py", "def worst(outputs, targets):\n    return (outputs[:, 0] - targets).abs().max()\n")
    lab.config(
        {"split.repeats": 2, "grid": {"seed": [1, 2]}, "metrics": ["r2", "own.py:worst"], "train.precision": "float64"}
    )
    done = lab.sweep()
    found = lab.command(
        "assess", done.run, "--json", "--baselines", "linear,sklearn.linear_model:Ridge", "--no-importance"
    ).json
    folds, errors, theirs = (
        [read_h5(lab.path / fold["predictions"]) for fold in done.json["folds"]],
        np.zeros((4, 96)),
        np.zeros((2, 96)),
    )
    for at, fold in enumerate(folds):
        rows, train = fold["rows"], np.setdiff1d(np.arange(96), fold["rows"])
        errors[at // 3, rows] = fold["outputs"][:, 0] - y[rows]
        theirs[at // 3 % 2, rows] = make_pipeline(StandardScaler(), Ridge()).fit(x[train], y[train]).predict(x[rows])
    assert found["metrics"]["r2"]["value"] == pytest.approx(1 - np.square(errors).mean() / y.var())
    worst = [np.abs(errors[:, drawn > 0]).max(axis=1).mean() for drawn in resamples(np.arange(96))]
    assert list(found["metrics"]["worst"].values()) == pytest.approx(
        [np.abs(errors).max(axis=1).mean(), *interval(worst, 96)]
    )
    for name in ("linear", "Ridge"):
        assert found["baselines"][name]["metrics"]["mae"]["value"] == pytest.approx(np.abs(theirs - y).mean())
    (points,) = found["curves"]["residuals"].values()
    assert sorted(points["y"]) == pytest.approx(sorted(-errors.ravel()))
    assert found["mistakes"][0]["row"] == np.abs(errors.mean(axis=0)).argmax()


@slow
def test_on_pure_noise_the_winner_of_50_trials_is_corrected_to_chance(lab):
    draw = np.random.default_rng(0)
    lab.data(x=draw.normal(size=(96, 20)), y=np.arange(96) % 2)
    lab.config(
        {
            "train": {"epochs": 1, "batch_size": 48},
            "split.folds": 2,
            "grid": {"model.args.hidden": [[n] for n in range(2, 52)]},
        }
    )
    done = lab.sweep()
    score = lab.command("assess", done.run, "--json", *QUICK).json["score"]
    kept = [read_h5(done.run / f"trial-{own['trials'][0]}/out-of-fold.h5") for own in done.json["ranking"]]
    right = np.array([own["predictions"] == own["targets"] for own in kept])
    each = [right[np.argmax(right @ drawn), drawn == 0].mean() for drawn in resamples(np.arange(96))]
    assert [score[key] for key in ("value", "low", "high")] == pytest.approx([np.mean(each), *interval(each, 96)])
    assert score["plain"] == pytest.approx(right.mean(axis=1).max())
    assert score["low"] < 0.5 < 0.58 < score["plain"]
    assert (score["method"], score["trials"]) == ("bootstrap correction", 50)


def test_a_nested_search_is_assessed_and_compared_by_its_nested_score(lab):
    lab.config({"train.epochs": 2, "grid": {"optimizer.lr": [0.02, 0.021, 0.022]}})
    nested, plain = lab.sweep(settings={"split.nested": 2}), lab.sweep()
    single = lab.sweep(settings={"grid": {}, "optimizer.lr": 0})
    score = lab.command("assess", nested.run, "--json", *QUICK).json["score"]
    assert (score["method"], score["value"]) == ("nested", pytest.approx(nested.json["nested"]["mean"]))
    sides = lab.command("compare", nested.run, plain.run, "--json").json
    assert sides["a"]["scores"] == [fold["score"] for fold in nested.json["nested"]["folds"]]
    assert [(sides[side]["nested"], sides[side]["optimistic"]) for side in "ab"] == [(True, False), (False, True)]
    marked = lab.command("compare", single.run, plain.run, "--metric", "loss").stdout
    assert "B is ahead, but its score is optimistic" in marked


def test_risks_are_compared_within_their_fold_only(lab):
    lab.data(**SURVIVAL)
    lab.config(COX)
    done = lab.sweep()
    found = lab.command("assess", done.run, "--json").json
    assert found["score"]["value"] == pytest.approx(done.json["trials"][0]["mean"]["concordance"])
    assert found["score"]["low"] < found["score"]["value"] < found["score"]["high"]
    assert "There is no linear baseline" in found["baselines"]["linear"]["verdict"]
