"""`TrainerClassifier` and `TrainerRegressor`: scikit-learn estimators, which train in the caller's process.

They use the trainer's own driver, and leave no files behind.
"""

import itertools
import numbers
import re
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import nn

from parallel_trainer import exact
from parallel_trainer.api.objects import Objects, is_frame
from parallel_trainer.checks.trials import check_trial
from parallel_trainer.config.keys import are_related
from parallel_trainer.config.loading import CheckedConfig, ConfigFile, check_config
from parallel_trainer.data.folds import ALL, NO_ROWS, FoldRows, Splits
from parallel_trainer.data.loading import load_like
from parallel_trainer.data.splits import draw_splits
from parallel_trainer.engine.inline import LocalHost
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.execution.bags import with_bags
from parallel_trainer.execution.driver import train_group
from parallel_trainer.execution.plan import Job, Plan
from parallel_trainer.experiment.experiment import Experiment, Resolver, Warn, check_fold
from parallel_trainer.inference.saved_models import outputs_of, unscored
from parallel_trainer.interface.requests import check_portable
from parallel_trainer.interface.results import HistoryLine
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.processes.fresh_interpreter import callers_state_kept
from parallel_trainer.processes.signals import StopRequest
from parallel_trainer.runtime.arrays import dense
from parallel_trainer.runtime.cells import as_text
from parallel_trainer.runtime.mean import MeanPrediction
from parallel_trainer.runtime.table import column_name
from parallel_trainer.runtime.weights import dense_state
from parallel_trainer.storage.files.tensors import read_weights
from parallel_trainer.storage.results.folds import folder_of
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import Trial, load_trial

_TARGET, _WEIGHT = "<target {}>", "<weight>"  # names that no column of the user's has
_GIVEN_BY = {
    "seed": "random_state",
    "model.name": "model",
    "model.args": "model_args",
    "loss.name": "loss",
    "train.epochs": "epochs",
    "train.batch_size": "batch_size",
    "optimizer.name": "optimizer",
    "optimizer.lr": "lr",
    "optimizer.weight_decay": "weight_decay",
    "data.normalize": "normalize",
    "early_stopping.patience": "patience",
    "split.inner": "validation_fraction",
    "data.path": "X",
    "data.dataset": "X",
    "data.targets": "y",
    "data.weights": "sample_weight",
}
_DATA = "<data>"
_NEED_A_FOLDER = (
    "warm_start",
    "checkpoint",
    "logging",
    "callbacks",
    "workers",
    "grid",
    "search",
    "pruning",
    "sequences",
)
_one_at_a_time = threading.RLock()  # threads share the generators that are seeded for each shard


class _Trainer(BaseEstimator):
    """Trains a PyTorch model on one thread, without `patience` to the bits of `train --fold all`.

    `model` is a built-in name, a class or factory, or a module to start from, and `model_args` its keyword arguments;
    `set_params` also takes one of them as `model_args__<name>`. `normalize` standardises the inputs, and a regression's
    targets. With `patience`, a share `validation_fraction` of the rows picks the epoch. `settings` holds any other
    config keys, such as `{"schedule": "cosine"}`. A DataFrame may have text columns and missing values.

    `epochs`, `batch_size` and `lr` are 30, 32 and 0.001 unless given, but the model `"table"` has its own defaults.
    """

    def __init__(
        self,
        model: Any = "mlp",
        *,
        model_args: Mapping[str, Any] | None = None,
        loss: Any = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        optimizer: Any = "adamw",
        lr: float | None = None,
        weight_decay: float | None = None,
        normalize: bool = True,
        patience: int | None = None,
        validation_fraction: float = 0.1,
        random_state: int | None = 1,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.model_args = model_args
        self.loss = loss
        self.epochs = epochs
        self.batch_size = batch_size
        self.optimizer = optimizer
        self.lr = lr
        self.weight_decay = weight_decay
        self.normalize = normalize
        self.patience = patience
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.settings = settings

    def set_params(self, **params: Any) -> Self:
        own = {key: params.pop(key) for key in list(params) if key.startswith("model_args__")}
        super().set_params(**params)
        if own:
            self.model_args = {**(self.model_args or {}), **{key.partition("__")[2]: own[key] for key in own}}
        return self

    @property
    def module_(self) -> nn.Module | None:
        """The trained model, or a list of a bag's. After unpickling it is None until the first prediction."""
        modules = self.fitted_.modules
        return (modules[0] if len(modules) == 1 else nn.ModuleList(modules)) if modules else None

    @property
    def history_(self) -> list[HistoryLine]:
        """A line for each epoch, as in history.jsonl."""
        return self.fitted_.history

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.model == "table"
        return tags

    def _fit(self, X: Any, y: np.ndarray, sample_weight: Any, of_the_task: dict[str, Any]) -> Self:
        """`X` has been checked, and `y` has a column for each target."""
        added = {_TARGET.format(at): column for at, column in enumerate(y.T)}
        settings: dict[str, Any] = {"data.path": _DATA, "data.targets": list(added)}
        if sample_weight is not None:
            added[_WEIGHT] = column_or_1d(check_array(sample_weight, ensure_2d=False, input_name="sample_weight"))
            settings["data.weights"] = _WEIGHT
            if not added[_WEIGHT].any():
                raise ValueError("Every sample_weight is zero, so no row would count.")
        check_consistent_length(X, *added.values())
        data = _as_data(X)
        objects, data = Objects(), data.assign(**added) if is_frame(data) else data | added
        try:
            settings |= self._settings(objects) | of_the_task | _further(objects.plain(self.settings or {}))
        except InputError as error:
            raise ValueError(str(error)) from None
        if is_frame(data):
            settings["data.categorical"] = _categories(data, settings.get("data.categorical", []))
        self.fitted_ = Fitted(settings, objects.named | {_DATA: data})
        return self

    def _settings(self, objects: Objects) -> dict[str, Any]:
        if not isinstance(self.random_state, numbers.Integral | None):
            raise ValueError("random_state must be a whole number, since every draw follows from that seed.")
        stopping = {"early_stopping.patience": self.patience, "evaluation.report": "best"}
        given = {
            "seed": self.random_state,
            "model": {"name": self.model, "args": self.model_args or {}},
            "loss": self.loss,
            "metrics": [],
            "data.normalize": "standard" if self.normalize else "none",
            "train.epochs": self.epochs,
            "train.batch_size": self.batch_size,
            "train.channels_last": False,
            "optimizer.name": self.optimizer,
            "optimizer.lr": self.lr,
            "optimizer.weight_decay": self.weight_decay,
            **(stopping | {"split.inner": self.validation_fraction} if self.patience is not None else {}),
        }
        defaults = {} if self.model == "table" else {"train.epochs": 30, "train.batch_size": 32, "optimizer.lr": 1e-3}
        return dict(objects.plain(defaults | {key: value for key, value in given.items() if value is not None}))

    def _checked(self, X: Any, *, reset: bool) -> Any:
        """A DataFrame stays one, for the trainer's own handling of text and missing values."""
        finite = "allow-nan" if self.model == "table" else True
        X = validate_data(
            self, dense(X), reset=reset, skip_check_array=is_frame(X), allow_nd=True, ensure_all_finite=finite
        )
        X = pd.DataFrame(X) if self.model == "table" and X.ndim == 2 and reset else X
        if reset:
            self._columns = list(X.columns) if is_frame(X) else None
            return X
        if self._columns is None:
            return check_array(X, allow_nd=True)
        return pd.DataFrame(X).set_axis(self._columns, axis=1)

    def _estimates(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.fitted_.estimates(_as_data(self._checked(X, reset=False)))


class TrainerClassifier(ClassifierMixin, _Trainer):
    __doc__ = f"""{_Trainer.__doc__}
    >>> import parallel_trainer as pt
    >>> from sklearn.datasets import load_iris
    >>> x, y = load_iris(return_X_y=True)
    >>> pt.TrainerClassifier(epochs=10, lr=0.01).fit(x, y).score(x, y) > 0.9
    True
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = self._checked(X, reset=True), column_or_1d(_targets(self, y, dtype=None), warn=True)
        check_classification_targets(y)
        self.classes_, indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only 1 class, and a classifier needs two or more.")
        return self._fit(X, indices[:, None], sample_weight, {"data.task": "classification"})

    def predict_proba(self, X: Any) -> np.ndarray:
        """A model with outputs for further classes, which `fit` did not see, shares them out among the others."""
        found = self._estimates(X)
        known = found[:, : len(self.classes_)]
        return found if known.shape == found.shape else known / known.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[likeliest])


class TrainerRegressor(RegressorMixin, _Trainer):
    __doc__ = f"""{_Trainer.__doc__}
    >>> import parallel_trainer as pt
    >>> from sklearn.datasets import load_diabetes
    >>> x, y = load_diabetes(return_X_y=True)
    >>> pt.TrainerRegressor(epochs=5).fit(x, y).predict(x[:3]).shape
    (3,)
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = self._checked(X, reset=True), _targets(self, y, dtype=np.float64)
        self.target_shape_ = y.shape[1:]
        scaling = {"data.normalize_targets": "standard" if self.normalize else "none"}
        return self._fit(X, y.reshape(len(y), -1), sample_weight, {"data.task": "regression", **scaling})

    def predict(self, X: Any) -> np.ndarray:
        return self._estimates(X).reshape(-1, *self.target_shape_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _further(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return dotted keys, so that a section adds to what the parameters set. A search over one of those must count."""
    found: dict[str, Any] = {}
    for key, value in settings.items():
        is_section = isinstance(value, Mapping) and any(own.startswith(f"{key}.") for own in _GIVEN_BY)
        found |= {f"{key}.{name}": item for name, item in value.items()} if is_section else {key: value}
    for key, (own, parameter) in itertools.product(found, _GIVEN_BY.items()):
        if are_related(key, own):
            raise ValueError(f"settings has {key}, which the parameter `{parameter}` gives. Set that instead.")
    return found


def _categories(frame: pd.DataFrame, named: Any) -> dict[str, list[str]]:
    """A column of pandas' type `category` has just its labels, whatever they look like and whichever come here."""
    found = {}
    for name, column in frame.select_dtypes("category").items():
        labels = set(map(as_text, column.cat.categories.tolist()))
        if column.hasnans:
            labels.add("")
        found[column_name(name)] = sorted(labels)
    if isinstance(named, Mapping):
        return found | dict(named)
    names = [named] if isinstance(named, str) else named
    return {name: [] for name in names} | found


def _targets(estimator: _Trainer, y: Any, dtype: Any) -> np.ndarray:
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    return np.asarray(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"))


def _as_data(X: Any) -> Any:
    return X.rename(columns=str) if is_frame(X) else {"x": X}


class Fitted:
    """A model trained on all the rows, none of which it keeps. `objects` holds what the settings name, as `_DATA`."""

    def __init__(self, settings: Mapping[str, Any], objects: Mapping[str, Any]) -> None:
        if unused := [key for key in settings if key.partition(".")[0] in _NEED_A_FOLDER]:
            raise ValueError(f"{unused[0]} has no effect in an estimator. Remove it, or use parallel_trainer.train.")
        if any(key.startswith("data.preprocess") for key in settings):
            raise ValueError("data.preprocess is not for an estimator. Put the transformer before it, in a Pipeline.")
        self._folder, self._objects = Path.cwd(), {name: own for name, own in objects.items() if name != _DATA}
        with _as_in_a_worker():
            checked = check_config(ConfigFile("estimator", self._folder, "", {}, "settings"), settings)
            check_portable(checked, on_gpus=False)
            exact.switch(checked.trials[0].train.portable)
            experiment = _experiment(checked, PartLoader(self._folder, objects, tracks=False))
            folds = [experiment.fold(1, own) for own in experiment.members(1, ALL)]
            self._train(experiment)
            self.modules = [fold.trained_model(*own) for fold, own in zip(folds, self._trained, strict=True)]
        self.config, self._scalings = folds[0].config, {fold.id: fold.scalings for fold in folds}
        description = folds[0].trial.source.description
        self._shapes, self._targets = description.input_shapes, replace(description.targets, values=None)

    def estimates(self, data: Any) -> np.ndarray:
        """Return probabilities or values, for rows in the form of `_DATA`."""
        with _as_in_a_worker():
            exact.switch(self.config.train.portable)
            folds, mean, model = self._over(data), MeanPrediction(self._targets.task), self.config.model
            self.modules = self.modules or [
                fold.trained_model(*own) for fold, own in zip(folds, self._trained, strict=True)
            ]
            source = folds[0].trial.source
            for fold, module, (_, epoch) in zip(folds, self.modules, self._trained, strict=True):
                outputs = outputs_of(
                    fold, module, epoch, source.description.rows, lambda rows: source.fetch(rows, False, 0)
                )
                mean.add(outputs, model.returns, model.class_axis)
            if isinstance(mean.values, dict):
                raise InputError("The model must give one array. Set model.output to pick it.")
            return np.asarray(mean.values)

    def __getstate__(self) -> dict[str, Any]:
        """Not every module can be pickled, so it is built again when it is next needed."""
        current = [
            (dense_state(module), epoch) for module, (_, epoch) in zip(self.modules, self._trained, strict=False)
        ]
        return vars(self) | {"modules": [], "_trained": current or self._trained}

    def _train(self, experiment: Experiment) -> None:
        host, job = LocalHost(1, StopRequest(), lambda message: None), Job(1, ALL)
        with tempfile.TemporaryDirectory("-estimator") as folder:
            plan = Plan(experiment, RunFolder(Path(folder)), debug=True)
            members = plan.members(job)
            ended = train_group(plan, tuple(members), host, lambda fold: LocalEngine(fold, host, None))
            outcomes = dict(with_bags(plan, [job], members, ended))
            if error := outcomes[job].result.error:
                raise InputError(error)
            self._trained: list[tuple[Mapping[str, torch.Tensor], int]] = [
                (
                    {name: one.clone() for name, one in read_weights(folder_of(result).weights).items()},
                    result.reported_epoch or 0,
                )
                for result in (outcomes[member].result for member in members)
            ]
            self.history = plan.folder.fold(*job).history()

    def _over(self, data: Any) -> list[Fold]:
        loader, config = PartLoader(self._folder, self._objects, tracks=False), unscored(self.config)
        source = load_like(data, config, loader, self._shapes, self._targets, key="X", labelled=False)
        _warn(*source.warnings)
        rows, trial = np.arange(source.description.rows), load_trial(1, config, source, None, loader)
        return [Fold(trial, own, FoldRows(rows[:2], rows), scalings) for own, scalings in self._scalings.items()]


def _experiment(checked: CheckedConfig, loader: PartLoader) -> Experiment:
    """The caller's process may have threads, and so cannot fork: its code is checked here."""

    def draw(drafts: list[Trial], warn: Warn) -> Splits:
        (draft,) = drafts
        folds = {ALL: FoldRows(draft.source.description.labelled, NO_ROWS)}
        if draft.config.split.inner:
            folds = draw_splits(draft.config, draft.source, loader, warn).folds
        return Splits({fold: rows for fold, rows in folds.items() if fold.bag == ALL}, NO_ROWS)

    resolver = Resolver(loader, lambda folds: list(map(check_trial, folds)))
    experiment = resolver.add(Experiment(checked, loader, {}, Splits({}, NO_ROWS)), [1], _warn, draw)
    check_fold(experiment.bare_fold(1, experiment.members(1, ALL)[0]))
    return experiment


def _warn(*texts: str) -> None:
    for text in texts:
        warnings.warn(text, stacklevel=2)


@contextmanager
def _as_in_a_worker() -> Iterator[None]:
    """Compute on one thread, and leave the caller's generators as they were. Bad input is a ValueError here."""
    with _one_at_a_time, callers_state_kept():
        torch.set_num_threads(1)
        try:
            yield
        except InputError as error:
            hint = " Such keys go in `settings`." if re.search(r"\b(data|train|model)\.[a-z]", str(error)) else ""
            raise ValueError(str(error).replace("--set ", "") + hint) from None
