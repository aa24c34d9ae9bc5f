"""Trains one model on all the rows that it is given, by the trainer's own driver, and predicts with it."""

import re
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from parallel_trainer.checks.trials import check_trial
from parallel_trainer.config.loading import CheckedConfig, ConfigFile, check_config
from parallel_trainer.data.folds import ALL, NO_ROWS, FoldRows, Splits
from parallel_trainer.data.loading import load_like
from parallel_trainer.data.splits import draw_splits
from parallel_trainer.engine.inline import LocalHost
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.execution.driver import train_group
from parallel_trainer.execution.plan import Job, Plan
from parallel_trainer.experiment.experiment import Experiment, Resolver, check_fold
from parallel_trainer.inference.saved_models import outputs_of, unscored
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.processes.fresh_interpreter import callers_state_kept
from parallel_trainer.processes.signals import StopRequest
from parallel_trainer.runtime.estimates import classes_first, estimates
from parallel_trainer.runtime.weights import dense_state
from parallel_trainer.storage.files.tensors import read_weights
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import load_trial

DATA = "<data>"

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


class Fitted:
    """`objects` holds what the settings name, such as `DATA`. It keeps none of the rows."""

    def __init__(self, settings: Mapping[str, Any], objects: Mapping[str, Any]) -> None:
        if unused := [key for key in settings if key.partition(".")[0] in _NEED_A_FOLDER]:
            raise ValueError(f"{unused[0]} has no effect in an estimator. Remove it, or use parallel_trainer.train.")
        self._folder, self._objects = Path.cwd(), {name: own for name, own in objects.items() if name != DATA}
        with _as_in_a_worker():
            checked = check_config(ConfigFile("estimator", self._folder, "", {}, "settings"), settings)
            experiment = _experiment(checked, PartLoader(self._folder, objects, tracks=False))
            fold = experiment.fold(1, ALL)
            self._train(experiment)
            self.module: nn.Module | None = fold.trained_model(self._weights, self._epoch)
        self.config, self._scalings, description = fold.config, fold.scalings, fold.trial.source.description
        self._shapes, self._targets = description.input_shapes, replace(description.targets, values=None)

    def estimates(self, data: Any) -> np.ndarray:
        """Return probabilities or values, for rows in the form of `DATA`."""
        with _as_in_a_worker():
            fold = self._over(data)
            self.module = self.module if self.module is not None else fold.trained_model(self._weights, self._epoch)
            source, model = fold.trial.source, self.config.model
            outputs = outputs_of(
                fold, self.module, self._epoch, source.description.rows, lambda rows: source.fetch(rows, False, 0)
            )
            return estimates(classes_first(outputs, model.class_axis), self._targets.task, model.returns)

    def __getstate__(self) -> dict[str, Any]:
        """Not every module can be pickled, so it is built again when it is next needed."""
        return vars(self) | {
            "module": None,
            "_weights": self._weights if self.module is None else dense_state(self.module),
        }

    def _train(self, experiment: Experiment) -> None:
        host = LocalHost(1, StopRequest(), lambda message: None)
        with tempfile.TemporaryDirectory("-estimator") as folder:
            plan = Plan(experiment, RunFolder(Path(folder)), debug=True)
            ((job, outcome),) = train_group(plan, (Job(1, ALL),), host, lambda fold: LocalEngine(fold, host, None))
            if outcome.result.weights is None:
                raise InputError(outcome.result.error or "")
            self._weights = {name: tensor.clone() for name, tensor in read_weights(outcome.result.weights).items()}
            self._epoch, self.history = outcome.result.reported_epoch or 0, plan.folder.fold(*job).history()

    def _over(self, data: Any) -> Fold:
        loader, config = PartLoader(self._folder, self._objects, tracks=False), unscored(self.config)
        source = load_like(data, config, loader, self._shapes, self._targets, key="X", labelled=False)
        _warn(*source.warnings)
        rows = np.arange(source.description.rows)
        return Fold(load_trial(1, config, source, None, loader), ALL, FoldRows(rows[:2], rows), self._scalings)


def _experiment(checked: CheckedConfig, loader: PartLoader) -> Experiment:
    """The caller's process may have threads, and so cannot fork: its code is checked here."""
    resolver = Resolver(loader, _warn, lambda folds: list(map(check_trial, folds)))
    experiment = Experiment(checked, loader, {}, Splits({}, NO_ROWS))
    draft = resolver.draft(checked, 1)
    rows = FoldRows(np.arange(draft.source.description.rows), NO_ROWS)
    if draft.config.split.inner:
        rows = draw_splits(draft.config, draft.source, loader, lambda warning: None).folds[ALL]
    experiment = resolver.add(replace(experiment, splits=Splits({ALL: rows}, NO_ROWS)), [draft], _warn)
    check_fold(experiment.bare_fold(1, ALL))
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
