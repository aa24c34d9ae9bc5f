"""Brings a run's saved models back to life, for `test`, `predict` and `export`."""

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError

from parallel_trainer.config.data import TableFormat
from parallel_trainer.config.keys import with_settings
from parallel_trainer.config.mistakes import explain
from parallel_trainer.config.optimization import Optimizer
from parallel_trainer.config.schema import Config
from parallel_trainer.data.folds import ALL, NO_ROWS, FoldId, FoldRows
from parallel_trainer.data.loading import warnings_of
from parallel_trainer.data.source import Source
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.engine.template import Template
from parallel_trainer.errors import InputError, listing
from parallel_trainer.experiment.events import Emit, Notice
from parallel_trainer.experiment.identity import differences
from parallel_trainer.experiment.new_rows import NewRows, load_new_rows
from parallel_trainer.experiment.plan import LocalHost
from parallel_trainer.experiment.requests import ModelRequest, pick_trial
from parallel_trainer.experiment.results import FoldResult
from parallel_trainer.experiment.run import pick_fold
from parallel_trainer.experiment.signals import StopRequest
from parallel_trainer.experiment.stored import stored_results
from parallel_trainer.parts.library import Library
from parallel_trainer.runs.folder import RunFolder
from parallel_trainer.runs.preprocessing import read_preprocessing
from parallel_trainer.runs.provenance import current_platform
from parallel_trainer.runs.tensor_files import read_tensors
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.trial import Trial

_PLACES_OF_SEQUENCES = ("sequences.labels", "sequences.index", "sequences.validation", "sequences.catalogue")


@dataclass(frozen=True)
class SavedModel:
    fold: FoldId
    result: FoldResult
    weights: Path
    epoch: int


class SavedModels:
    """The finished folds of one trial that a request picks."""

    def __init__(self, request: ModelRequest, emit: Emit) -> None:
        torch.set_num_threads(1)
        self.run = RunFolder.open(request.run)
        self.number = pick_trial(request.trial, len(self.run.trial_numbers))
        self.config = _without_training_parts(overridden(self.run.config(self.number), request))
        self.splits = self.run.splits()
        self.library = recorded_library(self.run, request, emit)
        self._request, self._emit = request, emit
        self.models = self._pick()
        self.preprocessing = read_preprocessing(self.run.fold(self.number, self.models[0].fold).preprocessing)
        if changes := differences(self.run.record["platform"], current_platform()):
            emit(Notice(f"The platform is not the run's ({'; '.join(changes)}), so last digits may differ.", True))

    def other_rows(self, location: NewRows, *, labelled: bool) -> Source:
        request, config, known = self._request, self.config, self.preprocessing
        source = load_new_rows(location, config, self.library, known, request.overrides, labelled=labelled)
        for warning in warnings_of(source):
            self._emit(Notice(warning, warning=True))
        return source

    def revive(
        self, trial: Trial, models: list[SavedModel], rows: int
    ) -> Iterator[tuple[SavedModel, Fold, LocalEngine]]:
        """Yield each model on an engine, with its own fold's preprocessing, to score about `rows` rows."""
        threads = max(1, min(self._request.threads, rows // self.config.evaluation.shard_size))
        with ExitStack() as stack:
            context = SimpleNamespace(trials={trial.number: trial})
            template = stack.enter_context(closing(Template(context))) if threads > 1 else None
            for model in models:
                scalings = read_preprocessing(self.run.fold(self.number, model.fold).preprocessing).scalings
                sample = np.arange(min(2, trial.source.description.rows))  # for lazy layers
                fold = Fold(trial, model.fold, FoldRows(sample, NO_ROWS), scalings)
                with LocalEngine(fold, LocalHost(threads, StopRequest(), self._emit), template) as engine:
                    engine.network.edit(functools.partial(_load, model.weights))
                    yield model, fold, engine

    def _pick(self) -> list[SavedModel]:
        finished = {
            FoldId.parse(result.label): result
            for result in stored_results(self.run, self.number)
            if result.status == "finished" and not result.nested_fold
        }
        if self._request.fold is not None:
            chosen = [pick_fold(self._request.fold, self.splits.count)]
        else:
            chosen = [fold for fold in finished if fold != ALL] or [ALL]
        if chosen[0] not in finished:
            which = "no finished fold" if self._request.fold is None else f"not finished fold {chosen[0]}"
            others = f" Finished: {listing(finished)}." if finished else ""
            raise InputError(f"{self.run.path} has {which}. Train it first.{others}")
        if self._request.fold is None and chosen != [ALL] and len(chosen) < self.splits.count:
            self._emit(
                Notice(f"Only {len(chosen)} of {self.splits.count} folds are finished: {listing(chosen)}.", True)
            )
        folders = {fold: self.run.fold(self.number, fold) for fold in chosen}
        return [SavedModel(f, finished[f], folders[f].weights, finished[f].reported_epoch or 0) for f in chosen]


def overridden(config: Config, request: ModelRequest) -> Config:
    """Apply `--set`, which may only say where things lie now."""
    movable = {
        "data.path",
        "data.inputs",
        "data.targets",
        "data.groups",
        "data.weights",
        "data.id",
        "data.preload",
        "data.cache",
        "data.row_axis",
        "data.allow_pickle",
        "data.images.folder",
        *(f"data.table.{key}" for key in TableFormat.model_fields),
        "split.test",
        *(_PLACES_OF_SEQUENCES if config.sequences else ()),
        *(key for key, _ in config.parts()),
    }
    settings = {}
    for key, value in request.overrides.items():
        if key not in movable:
            raise InputError(f"--set {key} would change the run. It takes only: {listing(sorted(movable), limit=40)}.")
        settings[f"{key}.name" if isinstance(value, str) and key in dict(config.parts()) else key] = value
        if (
            key in ("data.path", "split.test", *_PLACES_OF_SEQUENCES)
            and isinstance(value, str)
            and Path(value).exists()
        ):
            settings[key] = str(Path(value).absolute())
    try:
        changed = Config.model_validate(with_settings(config.model_dump(), settings))
    except ValidationError as error:
        raise InputError("\n".join(message for _, message in explain(error))) from None
    if len(changed.data.input_names) != len(config.data.input_names):
        raise InputError(f"--set data.inputs must name as many as the run has: {listing(config.data.input_names)}.")
    renamed, old = dict(zip(config.data.input_names, changed.data.input_names, strict=True)), config.data
    by_name: dict[str, Any] = {"input_types": old.input_types, "categorical": old.categorical}
    update = {
        key: {renamed.get(name, name): value for name, value in values.items()}
        for key, values in by_name.items()
        if values and isinstance(values, dict)
    }
    return changed.model_copy(update={"data": changed.data.model_copy(update=update)})


def _without_training_parts(config: Config) -> Config:
    data = config.data.model_copy(update={"transform": None})
    return config.model_copy(update={"data": data, "optimizer": Optimizer(), "schedule": None})


def recorded_library(run: RunFolder, request: ModelRequest, emit: Emit, *, copies_only: bool = False) -> Library:
    """Use the user's files where they are, as they may read files beside them; if any has changed, the copies."""
    code, folder = run.record["code"], Path(run.record["config_folder"])

    def unchanged(name: str) -> bool:
        original, copy = Path(code[name]["from"]), run.code / name
        return original.is_file() and copy.is_file() and original.read_bytes() == copy.read_bytes()

    if not code or (not copies_only and all(map(unchanged, code))):
        return Library(folder, request.objects)
    emit(Notice(f"Running the code recorded in {run.code}."))
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(run.code.resolve()))
    copies = {named: run.code / name for name, entry in code.items() for named in entry["named"]}
    return Library(folder, request.objects, copies)


def _load(path: Path, model: torch.nn.Module) -> None:
    try:
        model.load_state_dict(read_tensors(path))
    except RuntimeError as error:
        raise InputError(f"{path} does not fit the model. Give the model that the run trained.\n{error}") from None
