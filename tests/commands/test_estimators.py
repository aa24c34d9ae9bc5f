"""The scikit-learn estimators."""

import pickle
import random

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from parallel_trainer import TrainerClassifier, TrainerRegressor
from tests.support.lab import blobs, read_h5
from tests.support.parts import methods
from tests.support.slow import one_in, slow
from tests.support.tables import visits

X, Y = blobs().values()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("caller"))
    yield
    assert not list(folder.iterdir())


@pytest.mark.parametrize("kind", one_in(2, [TrainerClassifier, TrainerRegressor]))
@slow
def test_scikit_learns_own_checks_pass(kind):
    estimator = kind(
        model_args={"hidden": [16]}, epochs=6, lr=0.03, batch_size=64, settings={"train.precision": "float64"}
    )
    passed = {own["check_name"] for own in check_estimator(estimator, on_skip=None) if own["status"] == "passed"}
    assert "check_sample_weight_equivalence_on_sparse_data" in passed  # a weight of 2 is a second row


def test_a_fit_has_the_bits_of_the_final_fold_and_leaves_the_generators_alone(lab):
    def generators():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    (table := visits()).to_csv(lab.path / "visits.csv", index=False)
    inputs, before = table[["age", "dose", "site"]], generators()
    settings = {"train.shard_size": 4, "split.folds": 3}
    estimator = TrainerClassifier(
        model_args={"hidden": [8], "dropout": 0.2},
        epochs=5,
        batch_size=16,
        optimizer="adam",
        lr=0.01,
        settings=settings,
    )
    found = estimator.fit(inputs, table.outcome, table.weight).predict_proba(inputs)
    assert generators() == before
    data = {
        "path": "visits.csv",
        "inputs": list(inputs),
        "targets": "outcome",
        "weights": "weight",
        "normalize": "standard",
    }
    lab.config({"data": data, "train.epochs": 5})
    done = lab.train("--fold", "all", threads=3)
    assert all((done.weights[name] == value.numpy()).all() for name, value in estimator.module_.state_dict().items())
    lab.command("predict", done.run, "visits.csv", "--output", "predicted.h5")
    assert (found == read_h5(lab.path / "predicted.h5")["probabilities"]).all()
    assert (pickle.loads(pickle.dumps(estimator)).predict_proba(inputs) == found).all()


def test_patience_reports_the_best_epoch_on_rows_that_are_set_aside():
    x, y = np.random.default_rng(0).normal(size=(100, 4)), np.arange(100) % 2
    stopped = TrainerClassifier(epochs=40, lr=0.03, patience=2, validation_fraction=0.2).fit(x, y)
    best = min(stopped.history_, key=lambda line: line["validation"]["loss"])["epoch"]
    assert len(stopped.history_) == best + 2 < 40
    shorter = TrainerClassifier(epochs=best, lr=0.03, patience=40, validation_fraction=0.2).fit(x, y)
    assert (shorter.predict_proba(x) == stopped.predict_proba(x)).all()


def test_it_is_searched_within_a_pipeline_to_one_result_on_any_number_of_jobs():
    pipeline = make_pipeline(PCA(4), TrainerClassifier(epochs=3, lr=0.02, model_args={"dropout": 0.2}))
    search = GridSearchCV(
        pipeline, {"trainerclassifier__model_args__hidden": [[4], [16]]}, cv=2, scoring="neg_log_loss"
    )
    alone = clone(search).fit(X, Y)
    assert alone.best_estimator_[-1].module_[0].out_features == 16
    with joblib.parallel_config("threading"):
        assert search.set_params(n_jobs=3).fit(X, Y).best_score_ == alone.best_score_
    assert cross_val_score(alone.best_estimator_, X, Y, cv=2, scoring="neg_log_loss").mean() == alone.best_score_


def test_the_users_model_is_rehearsed():
    def softmax_net():
        return methods.net().append(torch.nn.Softmax(1))

    with pytest.raises(ValueError, match="ends in a softmax"):
        TrainerClassifier(softmax_net, epochs=1).fit(X, Y)
    with pytest.warns(UserWarning, match="ends in a softmax"):
        estimator = TrainerClassifier(softmax_net, epochs=1, normalize=False, settings={"train.strict": False}).fit(
            X, Y
        )
    np.testing.assert_allclose(estimator.predict_proba(X), estimator.module_(torch.tensor(X)).detach(), atol=1e-6)
    with pytest.raises(ValueError, match="no effect in an estimator"):
        TrainerClassifier(settings={"logging.tensorboard": True}).fit(X, Y)


def test_settings_add_to_the_parameters_and_never_replace_one():
    config = TrainerClassifier(epochs=1, lr=0.03, settings={"optimizer": {"clip_norm": 2}}).fit(X, Y).fitted_.config
    assert (config.optimizer.lr, config.optimizer.clip_norm) == (0.03, 2)
    for settings in ({"optimizer.lr": 1}, {"optimizer": {"lr": 1}}, {"optimizer": "sgd"}, {"model.args.hidden": [2]}):
        with pytest.raises(ValueError, match="which the parameter"):
            TrainerClassifier(settings=settings).fit(X, Y)


@pytest.mark.filterwarnings("ignore:.*count as two categories")
@pytest.mark.parametrize("labels", [("01", "1"), ("1.10", "1.1"), ("None", "NA"), (1, None)])
def test_a_frames_categories_stay_apart_whatever_they_look_like(labels):
    y = np.arange(32) % 2
    frame = pd.DataFrame({"code": pd.Categorical(np.array(labels, object)[y])})
    assert TrainerClassifier(epochs=5, lr=0.02).fit(frame, y).score(frame, y) == 1


def test_text_that_is_read_as_numbers_is_warned_of():
    with pytest.warns(UserWarning, match="has a type for text or categories, but is taken as a quantity"):
        TrainerClassifier(epochs=1).fit(pd.DataFrame({"code": ["01", "1", "2"] * 32}), Y)


def test_probabilities_add_up_when_the_rows_lack_a_class_of_the_model():
    estimator = TrainerClassifier(methods.net, epochs=1).fit(X[Y < 2], Y[Y < 2])
    np.testing.assert_allclose(estimator.predict_proba(X).sum(axis=1), 1)
