"""From a checked config to an experiment that is ready to train. Bad input is found here, before any worker.

An experiment is resolved once, from its config, data and code alone. Nothing changes it afterwards, a run folder least.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from parallel_trainer.checks.assumptions import assumptions, evaluation_limit_warnings, name_warnings, value_warnings
from parallel_trainer.checks.findings import Findings
from parallel_trainer.checks.leaks import duplicate_warnings, leak_warning
from parallel_trainer.checks.trials import check_in_fork
from parallel_trainer.config.data import Split
from parallel_trainer.config.keys import interpolation_warnings
from parallel_trainer.config.loading import CheckedConfig
from parallel_trainer.config.schema import Config
from parallel_trainer.config.sections import is_object
from parallel_trainer.data import sklearn_preload
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.folds import ALL, NO_ROWS, FoldId, Splits
from parallel_trainer.data.loading import load_like, load_source, locate, with_conventions
from parallel_trainer.data.source import Source
from parallel_trainer.data.splits import draw_splits, resolve_split
from parallel_trainer.experiment.identity import Identity
from parallel_trainer.experiment.warm_start import WarmWeights, load_warm_weights
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.parts.object_digest import object_digest
from parallel_trainer.storage.fold import tensorboard
from parallel_trainer.storage.run.code import code_entries, copy_name, module_file
from parallel_trainer.storage.run.record import CodeFile, TrialRecord
from parallel_trainer.support import user_code
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, listing
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.resolving import resolve
from parallel_trainer.training.fold.trial import Trial, load_trial

DATASETS = ("data.dataset", "data.validation")
"""The parts that count by their items, and not as objects."""

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Experiment:
    checked: CheckedConfig
    loader: PartLoader
    trials: Mapping[int, Trial]
    splits: Splits
    warm_weights: Mapping[int, WarmWeights] = field(default_factory=dict)
    findings: Mapping[int, Findings] = field(default_factory=dict)
    resolver: "Resolver | None" = None  # for the trials that TPE proposes later

    def with_trials(self, points: list[dict[str, Any]], numbers: Iterable[int], warn: Warn) -> "Experiment":
        """Return the experiment with these trials too. `points` has the settings of all trials so far."""
        assert self.resolver is not None
        longer = replace(self, checked=self.checked.with_points(points))
        new = sorted(set(numbers) - self.trials.keys())
        return self.resolver.add(longer, [self.resolver.draft(longer.checked, number) for number in new], warn)

    def fold(self, trial: int, fold: FoldId) -> Fold:
        """Raises the refusal of the trial's rehearsal, so that the other trials can go on."""
        if trial in self.findings and (refusal := self.findings[trial].refusal):
            raise InputError(*refusal)
        rows = self.splits.folds[fold]
        return Fold(self.trials[trial], fold, rows, self.trials[trial].source.fit(rows.train))

    def bare_fold(self, trial: int, fold: FoldId) -> Fold:
        """Return a fold without its preprocessing: enough to count its batches and shards."""
        return Fold(self.trials[trial], fold, self.splits.folds[fold], [])

    def notes(self, number: int) -> list[str]:
        """Say what was inferred for a trial, and what its rehearsal confirmed."""
        notes = list(assumptions(self.trials[number]))
        if self.splits.is_ordered:
            notes.append("The given folds follow time, so the splits within them do too (split.ordered).")
        return notes + self.findings[number].notes

    def leak_warning(self, fold: Fold) -> str | None:
        warm = self.warm_weights.get(fold.trial.number)
        return leak_warning(fold, self.splits, warm.run, warm.file_of) if warm and warm.run else None

    @functools.cached_property
    def code(self) -> dict[str, CodeFile]:
        """The user's files, by their names in a run's code/."""
        names = {path: module_file(path, module) for path, module in self.loader.user_modules.items()}
        names |= {path: copy_name(path, module) for path, module in self.loader.lazy_modules.items()}
        return code_entries(names, self.loader.files)

    @functools.cached_property
    def identity(self) -> Identity:
        sweep = self.checked.sweep
        return Identity(
            lambda number: self.trials[number].config,
            self.trial_record,
            sweep,
            range(1, 1 + (sweep.grid_size if sweep.tpe else sweep.count)),
            self.splits,
            {name: user_code.content(Path(entry["from"])) for name, entry in self.code.items()},
            {given: name for name, entry in self.code.items() for given in entry["named"]},
        )

    def trial_record(self, number: int) -> TrialRecord:
        assert self.resolver is not None
        trial, warm = self.trials[number], self.warm_weights.get(number)
        data, test = trial.source.description, trial.test_source.description if trial.test_source else None
        objects = {key: part.name for key, part in trial.config.parts() if is_object(part.name)}
        return {
            "trial": number,
            "settings": self.checked.points[number - 1],
            "data": data.digest,
            "frames": data.stored_digest,
            "test_data": test.digest if test else None,
            "test_frames": test.stored_digest if test else None,
            "warm_start": warm.digest if warm else None,
            "objects": {key: self.resolver.object_digest(name) for key, name in objects.items() if key not in DATASETS},
        }


def prepare(
    checked: CheckedConfig, objects: Mapping[str, Any], warn: Warn, gpu: str | None = None, *, debug: bool = False
) -> Experiment:
    """Code that fails on the CPU is rehearsed on `gpu`. With `debug`, code that crashes is rehearsed here."""
    torch.set_num_threads(1)
    loader = PartLoader(checked.file.folder, objects)
    resolver = Resolver(loader, warn, functools.partial(check_in_fork, gpu=gpu, debug=debug))
    empty = Experiment(checked, loader, {}, Splits({}, NO_ROWS), resolver=resolver)
    drafts = [resolver.draft(checked, number) for number in range(1, len(checked.trials) + 1)]
    for point in checked.sweep.extreme_points():  # so that all the code that TPE may choose is part of the experiment
        for key, part in checked.config_of(point).parts():
            loader.find(part, key)
    if drafts[0].config.logging.tensorboard:
        tensorboard.check_installed()
    splits = draw_splits(drafts[0].config, drafts[0].source, loader, warn, checked.sweep.count)
    sklearn_preload.stop()
    experiment = resolver.add(replace(empty, splits=splits), drafts, warn)
    loader.note_lazy_imports()
    return experiment


class Resolver:
    """Makes trials of configs. It loads and checks once what several have in common."""

    def __init__(self, loader: PartLoader, warn: Warn, check: Callable[[list[Fold]], list[Findings]]) -> None:
        self.object_digest = functools.cache(lambda name: object_digest(loader.objects[name]))
        self._loader, self._warn, self._check = loader, warn, check
        self._split: Split | None = None
        self._sources: dict[str, tuple[Source, Source | None]] = {}
        self._warm_weights: dict[str, WarmWeights] = {}
        self._findings: dict[str, Findings] = {}
        self._of_data: dict[int, list[str]] = {}  # the warnings about a source, by its id

    def draft(self, checked: CheckedConfig, number: int) -> Trial:
        """Return a trial with all its defaults filled in, but for those that its checks find."""
        given, loader = checked.trials[number - 1], self._loader
        key = source_key(given)
        source = self._sources[key][0] if key in self._sources else load_source(given, loader)
        self._split = self._split or resolve_split(given.split, source.description)
        config = resolve(given, source, loader, self._split)
        if key not in self._sources:
            self._sources[key] = source, load_test_source(config, source, loader)
            for warning in [warning for one in self._sources[key] if one for warning in one.warnings]:
                self._warn(warning)
        if len({source.description.rows for source, _ in self._sources.values()}) > 1:
            raise InputError("The trials' data differ in their number of rows, so they cannot share folds.", "grid")
        trial = load_trial(number, config, *self._sources[key], loader)
        if trial.new_loss and given.metrics is None:  # the classes' weights are likely in the loss
            config = resolve(given.with_values({"metrics": []}), source, loader, self._split)
            trial = load_trial(number, config, *self._sources[key], loader)
        if config.warm_start and repr(config.warm_start) not in self._warm_weights:
            self._warm_weights[repr(config.warm_start)] = load_warm_weights(config.warm_start, loader.folder)
        return trial

    def add(self, experiment: Experiment, drafts: list[Trial], warn: Warn) -> Experiment:
        """Check the drafts, and return the experiment with the trials that they become."""
        splits = experiment.splits
        first = next((fold for fold in splits.folds if fold != ALL), ALL)
        keys = {draft.number: _check_key(draft.config) for draft in drafts}
        unchecked = {keys[draft.number]: draft for draft in drafts[::-1] if keys[draft.number] not in self._findings}
        folds = [Fold(draft, first, splits.folds[first], []) for draft in unchecked.values()]
        self._findings |= zip(unchecked, self._check(folds), strict=True)

        findings = {number: self._findings[key] for number, key in keys.items()}
        trials = {draft.number: findings[draft.number].applied_to(draft) for draft in drafts}
        starts = {number: repr(trial.config.warm_start) for number, trial in trials.items() if trial.config.warm_start}
        experiment = replace(
            experiment,
            trials={**experiment.trials, **trials},
            findings={**experiment.findings, **findings},
            warm_weights={**experiment.warm_weights, **{n: self._warm_weights[key] for n, key in starts.items()}},
        )
        self._give_warnings(experiment, list(trials), warn)
        return experiment

    def _give_warnings(self, experiment: Experiment, numbers: list[int], warn: Warn) -> None:
        concerned: dict[str, list[int]] = {}
        for number in numbers:
            trial, given = experiment.trials[number], experiment.checked.trials[number - 1]
            if id(trial.source) not in self._of_data:
                names = name_warnings(trial, classes_are_listed=given.data.classes is not None)
                self._of_data[id(trial.source)] = [*names, *duplicate_warnings(trial, experiment.splits)]
            for warning in (
                *(text for _, text in interpolation_warnings(given.model_dump(exclude_defaults=True))),
                *self._of_data[id(trial.source)],
                *value_warnings(trial),
                *experiment.findings[number].warnings,
                *evaluation_limit_warnings(trial, experiment.splits),
            ):
                concerned.setdefault(warning, []).append(number)
        for warning, own in concerned.items():
            whose = f"{'Trials' if len(own) > 1 else 'Trial'} {listing(own)}: "
            warn(warning if len(own) == len(numbers) else whose + warning)


def _check_key(config: Config) -> str:
    """Trials that differ only in their seed and in their optimizers' rates share their checks."""
    steppers = [(key, part.name) for key, part in config.parts() if "optimizer" in key]
    phases = [(phase.name, phase.layers, phase.loss, phase.optimizer.args) for phase in config.phases]
    train, scoring = config.train.model_dump(exclude={"epochs"}), (config.metrics, config.evaluation)
    rules = [rule.model_dump(exclude={"lr_factor", "gradient_factor", "decay_factor"}) for rule in config.layers]
    stepping = steppers, config.optimizer.args, phases, rules
    return repr((source_key(config), config.model, train, scoring, config.sampler, stepping))


def source_key(config: Config) -> str:
    """Trials share their data wherever the settings that shape it agree."""
    of_model = config.model.is_built_in, config.model.lightning, config.has_own_steps
    return repr((config.data, config.loss, of_model, config.sequences, config.is_streaming))


def load_test_source(config: Config, source: Source, loader: PartLoader) -> Source | None:
    if not isinstance(config.split.test, str):
        return None
    if config.data.dataset is not None:
        raise InputError("A test file needs data from arrays. With a Dataset, set a fraction.", "split.test")
    location, data = locate(config.split.test, loader, "split.test"), source.description
    config = with_conventions(config, source.conventions) if isinstance(source, ArraySource) else config
    return load_like(location, config, loader, data.input_shapes, data.targets, key="split.test")


def check_fold(fold: Fold) -> None:
    """Refuse a fold that cannot be trained as configured."""
    config = fold.config
    if not fold.batches_per_epoch:
        raise InputError(
            f"Fold {fold.id} has {counted(fold.rows.train, 'training row')}, fewer than one batch, and "
            "train.drop_last would drop them all. Lower train.batch_size.",
            "train.drop_last",
        )
    check_validation_rows(fold, steers=config.chooses_epoch)


def check_validation_rows(fold: Fold, *, steers: bool) -> None:
    """`steers` says whether scores on validation rows choose the epoch or the rate."""
    config = fold.config
    if steers and fold.id == ALL and not config.split.inner:
        raise InputError(
            "Fold all holds no row out, so nothing can choose its epoch. Set split.inner, or fix train.epochs "
            "and remove early_stopping, evaluation.report and any scheduler that follows a score.",
            "split.inner",
        )
    if steers and config.evaluation.every > config.train.epochs:
        message = "evaluation.every is above train.epochs, so no epoch could be chosen. Lower it."
        raise InputError(message, "evaluation.every")
