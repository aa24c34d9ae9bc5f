"""A run's saved models, for `test`, `predict` and `export`: on engines, or as ordinary modules for the runtime."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import nn

from parallel_trainer.config.built_in import OF_THE_LOSS
from parallel_trainer.config.optimization import Optimizer
from parallel_trainer.config.schema import Config, Loss
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.folds import ALL, NO_ROWS, FoldId, FoldRows, pick_fold
from parallel_trainer.data.source import Source
from parallel_trainer.engine.devices import choose_gpus
from parallel_trainer.engine.inline import LocalHost
from parallel_trainer.engine.local import LocalEngine
from parallel_trainer.experiment.experiment import source_key
from parallel_trainer.experiment.reopen import RecordedRun
from parallel_trainer.inference.new_data import NewRows, load_new_rows
from parallel_trainer.interface.events import Emit, Message, Notice
from parallel_trainer.interface.requests import ModelRequest
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.processes.fork_server import ForkServer
from parallel_trainer.processes.signals import StopRequest
from parallel_trainer.runtime.arrays import cut
from parallel_trainer.runtime.predicting import Predictor
from parallel_trainer.runtime.preprocessing import Scaling, doubtful_values
from parallel_trainer.runtime.transformer import Transformer, unknown_labels
from parallel_trainer.runtime.weights import load_state
from parallel_trainer.storage.files.tensors import read_weights
from parallel_trainer.storage.fold.folder import KEPT_FIX, FoldFolder, damaged_files
from parallel_trainer.storage.fold.preprocessing import read_preprocessing
from parallel_trainer.storage.results.ensemble import Chosen, Members
from parallel_trainer.storage.results.folds import folder_of, stored_result, stored_results
from parallel_trainer.storage.results.summary import best_trial_note
from parallel_trainer.storage.run.provenance import current_platform
from parallel_trainer.storage.run.record import differences
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.seeds import Purpose
from parallel_trainer.support.text import listing
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.preprocess import transformed
from parallel_trainer.training.fold.trial import Trial, load_trial
from parallel_trainer.training.types.shards import Subset


@dataclass(frozen=True)
class SavedModel:
    fold: FoldId
    result: FoldResult
    weights: Path
    epoch: int

    @property
    def folder(self) -> FoldFolder:
        return folder_of(self.result)


class SavedRun:
    """The saved models that a request picks: the finished folds of one trial, of its seeds, or of an ensemble."""

    def __init__(self, request: ModelRequest, emit: Emit) -> None:
        self.warnings: list[str] = []
        self.request, self._show = request, emit
        self.gpus = choose_gpus(request.gpus)  # before the user's code is loaded
        self.recorded = RecordedRun(request, self.emit)
        self.run, self.loader = self.recorded.folder, self.recorded.loader
        if self.run.config(1).fit:
            raise InputError(
                f"{self.run.path} was trained by a fit, whose predictor is not saved. So it cannot be tested again, "
                "predict or be exported. To score or predict other rows, set split.test to them and sweep again: rows "
                "without targets give submission.csv. To keep a model, save it in fold.dir, and train --fold all."
            )
        if problem := self.recorded.changes():
            if not request.accept_platform:
                raise InputError(f"{problem} Restore that, train again, or go on all the same with --accept-platform.")
            self.warn(problem)
        self.chosen, self.is_ensemble = (
            Chosen(self.run, request.trial, self.recorded.config),
            request.trial == "ensemble",
        )
        members, self.splits = self.chosen.members, self.run.splits()
        if request.trial == "best":
            first = next(iter(members))
            emit(Notice(best_trial_note(first, self.run.settings(first))))
        if len(members) > 1 or self.is_ensemble:
            emit(Notice(self.chosen.note))
        self.trials = self._trained(members)
        self._new_rows: dict[str, Source] = {}
        if changes := differences(self.run.record["platform"], current_platform() | self.gpus.platform):
            self.warn(f"The platform is not the run's ({'; '.join(changes)}), so last digits may differ.")

    def _trained(self, members: Members) -> list["SavedModels"]:
        """An ensemble needs all its members. Of seeds, those will do that are trained."""
        trials, missing = [], {}
        for number, weight in members.items():
            try:
                trials.append(SavedModels(self, number, weight))
            except _NotTrained as error:
                missing[number] = error
        if missing and (self.is_ensemble or not trials):
            raise InputError(str(next(iter(missing.values()))))
        if missing:
            self.warn(f"Of the seeds, only trials {listing(own.number for own in trials)} have such a model so far.")
        return trials

    def other_rows(self, location: NewRows, saved: "SavedModels", *, labelled: bool) -> Source:
        """Read other rows for one trial, and only once for all that read them alike."""
        if (key := source_key(saved.config)) not in self._new_rows:
            self._new_rows[key] = saved.other_rows(location, labelled=labelled)
        return self._new_rows[key]

    def warn(self, text: str) -> None:
        self.emit(Notice(text, warning=True))

    def emit(self, message: Message) -> None:
        if isinstance(message, Notice) and message.warning and not message.passing:
            if message.text in self.warnings:
                return
            self.warnings.append(message.text)
        self._show(message)


class _NotTrained(InputError):
    pass


class SavedModels:
    """The finished folds of one trial, or their members. `weight` is that of them all, in the mean."""

    def __init__(self, whole: SavedRun, number: int, weight: float) -> None:
        self.number, self.weight = number, weight
        self.run, self.loader, self.splits, self.warn = whole.run, whole.loader, whole.splits, whole.warn
        self._request, self._gpus, self._emit = whole.request, whole.gpus, whole.emit
        self.config = _without_training_parts(whole.recorded.config(number))
        self.models = self._pick()
        self.folds = list(dict.fromkeys(model.fold.label for model in self.models))
        self.preprocessing = read_preprocessing(self.models[0].folder.preprocessing)

    def other_rows(self, location: NewRows, *, labelled: bool) -> Source:
        request, config, known = self._request, self.config, self.preprocessing
        source = load_new_rows(location, config, self.loader, known, request.overrides, labelled=labelled)
        arrays = [entry.values for entry in source.inputs] if isinstance(source, ArraySource) else []
        given = source.given if isinstance(source, ArraySource) else None
        unknown = unknown_labels(given.inputs, known.inputs[0]) if given else ()
        for warning in [*source.warnings, *unknown, *doubtful_values(arrays, known.inputs)]:
            self.warn(warning)
        return source

    def on_engines(
        self, trial: Trial, models: list[SavedModel], subsets: Callable[[SavedModel], list[np.ndarray]]
    ) -> Iterator[tuple[SavedModel, Fold, LocalEngine]]:
        """Yield each model on an engine, with its own fold's preprocessing, to score these rows and any test file."""
        rows = sum(map(len, subsets(models[0]))) + (trial.test_source.description.rows if trial.test_source else 0)
        offered = 1 if self._gpus.exclusive else self._gpus.workers(self._request.threads)
        threads = max(1, min(offered, rows // self.config.evaluation.shard_size))
        host = LocalHost(threads, StopRequest(), self._emit, self._gpus.for_workers(threads))
        with ExitStack() as stack:
            context = SimpleNamespace(trials={trial.number: trial})
            fork_server = stack.enter_context(closing(ForkServer(context))) if threads > 1 else None
            for model in models:
                fold = self._fold(trial, model, subsets(model))
                with LocalEngine(fold, host, fork_server) as engine:
                    engine.flat_model.edit(functools.partial(_load, model.weights))
                    yield model, fold, engine

    def as_modules(self, source: Source, rows: np.ndarray) -> Iterator[tuple[SavedModel, Fold, nn.Module]]:
        """Yield each model as an ordinary module, with its fold over these rows of `source`."""
        trial = load_trial(self.number, unscored(self.config), source, None, self.loader)
        for model in self.models:
            fold = self._fold(trial, model, [rows])
            with _fitting(model.weights):
                module = fold.trained_model(read_weights(model.weights), model.epoch)
            yield model, fold, module

    def _fold(self, trial: Trial, model: SavedModel, subsets: list[np.ndarray]) -> Fold:
        sample = np.arange(min(2, trial.source.description.rows))  # for lazy layers
        if self.config.data.preprocess:
            subsets = subsets if any(map(len, subsets)) else [sample]
            trial = trial.with_inputs(transformed(trial, Transformer(model.folder.transformer.read_bytes()), subsets))
        return Fold(
            trial, model.fold, FoldRows(sample, NO_ROWS), read_preprocessing(model.folder.preprocessing).scalings
        )

    def _pick(self) -> list[SavedModel]:
        finished = self._finished(None)
        if self._request.fold is not None:
            chosen = [pick_fold(self._request.fold, self.splits.count)]
        else:
            chosen = [fold for fold in finished if fold != ALL] or [ALL]
        if len(chosen) == 1:  # it need not be as long as the others
            finished |= self._finished(chosen[0])
        if chosen[0] not in finished:
            which = "no finished fold" if self._request.fold is None else f"not finished fold {chosen[0]}"
            others = f" Finished: {listing(finished)}." if finished else ""
            of_trial = f" of trial {self.number}" if len(self.run.trial_numbers) > 1 else ""
            fix = "Train it first."
            if self.run.decisions_file.exists():
                fix = f"If it was pruned, sweep --trial {self.number} trains it on."
            raise _NotTrained(f"{self.run.path} has {which}{of_trial}. {fix}{others}")
        if self._request.fold is None and chosen != [ALL] and len(chosen) < self.splits.count:
            self._emit(
                Notice(f"Only {len(chosen)} of {self.splits.count} folds are finished: {listing(chosen)}.", True)
            )
        if self.config.split.bag:
            chosen = [member for fold in chosen for member in self.splits.members(fold)]
            finished = {own: stored_result(self.run, self.number, own, self.config.train.epochs) for own in chosen}
            if lost := [own for own, result in finished.items() if result.status != "finished"]:
                raise InputError(
                    f"Fold {lost[0]} is missing. Run the command that trained the run again, which repairs it."
                )
        folders = {fold: folder_of(finished[fold]) for fold in chosen}
        if damaged := [
            path for f in folders.values() for path in damaged_files(f, [f.weights, f.preprocessing, f.transformer])
        ]:
            fix = "Run the command that trained the run again, which repairs it."
            raise InputError(
                f"Damaged: {listing(damaged)}. {KEPT_FIX if FoldFolder(damaged[0].parent).is_kept else fix}"
            )
        return [SavedModel(f, finished[f], folders[f].weights, finished[f].reported_epoch or 0) for f in chosen]

    def _finished(self, only: FoldId | None) -> dict[FoldId, FoldResult]:
        results = stored_results(self.run, [self.number], only)
        return {FoldId.parse(r.label): r for r in results if r.status == "finished" and not r.nested_fold}


def _without_training_parts(config: Config) -> Config:
    data = config.data.model_copy(update={"transform": None})
    phases = [phase.model_copy(update={"optimizer": Optimizer()}) for phase in config.phases]
    layers = [rule.model_copy(update={"optimizer": None}) for rule in config.layers]
    return config.model_copy(
        update={"data": data, "optimizer": Optimizer(), "schedule": None, "phases": phases, "layers": layers}
    )


def unscored(config: Config) -> Config:
    """Return the config of a model that only predicts, so that the user's losses and metrics need not be at hand."""
    is_models = config.model.lightning or (config.loss and config.loss.name == "model")  # which says how to call it
    model = config.model.model_copy(
        update={"frozen": [p for p in config.model.frozen if not p.startswith(OF_THE_LOSS)]}
    )
    layers = [rule for rule in config.layers if not (rule.name or "").startswith(OF_THE_LOSS)]
    loss = config.loss if is_models else Loss(name="mse")
    return config.model_copy(update={"model": model, "layers": layers, "loss": loss, "phases": [], "metrics": []})


def _load(path: Path, model: nn.Module) -> None:
    with _fitting(path):
        load_state(model, read_weights(path))


@contextmanager
def _fitting(path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InputError(f"{path} does not fit the model. Give the model that the run trained.\n{error}") from None


def outputs_of(fold: Fold, module: nn.Module, epoch: int, rows: int, fetch: Callable[[np.ndarray], Any]) -> Any:
    """Return an ordinary module's outputs for `rows` rows of arrays. `fetch` gives some of them, as a source does."""
    config, source, scaling = fold.config, fold.trial.source, fold.scalings[-1]
    predictor = Predictor(
        module,
        functools.partial(fold.seed, Purpose.EVALUATION, epoch, Subset.UNLABELLED),
        config.train.precision,
        config.model.output,
        targets_as(config),
        scaling if config.data.normalize_targets != "none" and isinstance(scaling, Scaling) else None,
        augmentation=fold.trial.augmentation,
    )
    shards = cut(np.arange(rows), config.evaluation.shard_size)
    return predictor.outputs(shards, lambda shard: source.assemble(fetch(shard), fold.scalings, fold.trial.dtype)[0])


def targets_as(config: Config) -> str | None:
    """Return the keyword under which a model that computes its own loss takes the targets."""
    return config.loss.args.get("targets_as") if config.loss and config.loss.name == "model" else None
