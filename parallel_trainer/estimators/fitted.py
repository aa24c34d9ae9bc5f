"""Trains one model on all the rows that it is given, by the trainer's own loop, and predicts with it."""

import collections
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from parallel_trainer.checks.rehearsal.rehearse import needs_rehearsal, rehearse_here
from parallel_trainer.config.loading import ConfigFile, check_config
from parallel_trainer.config.schema import Config
from parallel_trainer.data.folds import ALL, NO_ROWS, FoldRows
from parallel_trainer.data.loading import load_like, load_source
from parallel_trainer.data.splits import draw_splits, resolve_split
from parallel_trainer.engine.devices import build_flat_model
from parallel_trainer.engine.inline import InlineEngine, LocalHost
from parallel_trainer.experiment.experiment import check_fold
from parallel_trainer.inference.saved_models import outputs_of, unscored
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.processes.fresh_interpreter import callers_state_kept
from parallel_trainer.processes.signals import StopRequest
from parallel_trainer.runtime.estimates import classes_first, estimates
from parallel_trainer.runtime.weights import dense_state
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.resolving import resolve
from parallel_trainer.training.fold.trial import load_trial
from parallel_trainer.training.loop import train as loop
from parallel_trainer.training.loop.epochs import load_reported
from parallel_trainer.training.loop.state import FoldState
from parallel_trainer.training.model.flat_model import private_memory
from parallel_trainer.training.types.shards import Clock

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
            (config,) = check_config(ConfigFile("estimator", self._folder, "", {}, "settings"), settings).trials
            fold = _fold(config, PartLoader(self._folder, objects, tracks=False))
            self._train(fold)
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

    def _train(self, fold: Fold) -> None:
        flat_model = build_flat_model(fold, None, private_memory)
        state, host = FoldState(fold, flat_model), LocalHost(1, StopRequest(), lambda message: None)
        with closing(InlineEngine(fold, flat_model, host, Clock())) as engine:
            collections.deque(loop.train(fold, state, engine), maxlen=0)
            with state.reported_weights():
                self._epoch = load_reported(fold, state, engine)
                self._weights = {name: tensor.clone() for name, tensor in flat_model.state_dict().items()}
        self.history = state.progress.history

    def _over(self, data: Any) -> Fold:
        loader, config = PartLoader(self._folder, self._objects, tracks=False), unscored(self.config)
        source = load_like(data, config, loader, self._shapes, self._targets, key="X", labelled=False)
        _warn(source.warnings)
        rows = np.arange(source.description.rows)
        return Fold(load_trial(1, config, source, None, loader), ALL, FoldRows(rows[:2], rows), self._scalings)


def _fold(given: Config, loader: PartLoader) -> Fold:
    source = load_source(given, loader)
    config, rows = resolve(given, source, loader), FoldRows(np.arange(source.description.rows), NO_ROWS)
    if config.split.inner:
        config = config.model_copy(update={"split": resolve_split(config.split, source.description)})
        rows = draw_splits(config, source, loader, lambda warning: None).folds[ALL]
    trial = load_trial(1, config, source, None, loader)
    check_fold(fold := Fold(trial, ALL, rows, source.fit(rows.train), tracing="when it pays"))
    _warn(source.warnings)
    if not needs_rehearsal(trial):
        return fold
    if (findings := rehearse_here(fold)).refusal:
        raise InputError(*findings.refusal)
    _warn(findings.warnings)
    inferred = {key: getattr(config.model, key) or getattr(findings, key) for key in config.model.inferred}
    config = config.model_copy(update={"model": config.model.model_copy(update=inferred)})
    return replace(fold, trial=replace(trial, config=config))


def _warn(texts: list[str]) -> None:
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
            hint = " Such keys go in `settings`." * bool(re.search(r"\b(data|train|model)\.[a-z]", str(error)))
            raise ValueError(str(error).replace("--set ", "") + hint) from None
