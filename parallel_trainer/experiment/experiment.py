"""From a checked config to an experiment that is ready to train. Bad input is found here, before any worker.

An experiment is resolved once, from its config, data and code alone. Nothing changes it afterwards, a run folder least.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from parallel_trainer.checks.assumptions import (
    assumptions,
    check_metrics_are_clear,
    evaluation_limit_warnings,
    group_warnings,
)
from parallel_trainer.checks.findings import Correction, Findings
from parallel_trainer.checks.leaks import overlap, refuse_overlap
from parallel_trainer.checks.trials import check_in_fork
from parallel_trainer.config.data import DEFAULT_INNER, Split
from parallel_trainer.config.keys import flatten
from parallel_trainer.config.loading import CheckedConfig
from parallel_trainer.config.schema import Config
from parallel_trainer.config.sections import is_object
from parallel_trainer.data import sklearn_preload
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.folds import ALL, NO_ROWS, FoldId, Splits
from parallel_trainer.data.loading import load_like, load_source, locate, with_conventions
from parallel_trainer.data.row_hashes import Seen
from parallel_trainer.data.source import Source, seen_in, values_digest
from parallel_trainer.data.splits import draw_splits, resolve_split
from parallel_trainer.experiment.identity import Identity, key_hash
from parallel_trainer.experiment.recipe import with_table_inputs, with_table_training
from parallel_trainer.experiment.warm_start import WarmWeights, load_warm_weights
from parallel_trainer.fitting.calling import check_fit
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.parts.object_digest import object_digest
from parallel_trainer.runtime.transformer import skops_io
from parallel_trainer.storage.fold import tensorboard
from parallel_trainer.storage.run.code import code_entries, copy_name, module_file
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.storage.run.provenance import current_platform
from parallel_trainer.storage.run.record import CodeFile, TrialRecord
from parallel_trainer.storage.run.transformers import fitted_once
from parallel_trainer.support import user_code
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, listing
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.preprocess import fit_transformer, transformed
from parallel_trainer.training.fold.resolving import resolve
from parallel_trainer.training.fold.trial import Transformed, Trial, load_trial
from parallel_trainer.training.loop.evaluate import test_rows, test_subset
from parallel_trainer.training.types.shards import Subset

DATASETS = ("data.dataset", "data.validation")
"""The parts that count by their items, and not as objects."""

Warn = Callable[[str], None]

_MOST_CHECKS = 5  # of one trial, since one correction may bring the next to light
_TYPES = "data.input_types."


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
        return self.resolver.add(longer, new, warn)

    def fold(self, trial: int, fold: FoldId, run: RunFolder | None = None, last_epoch: int | None = None) -> Fold:
        """Raises the refusal of the trial's rehearsal, so that the other trials can go on.

        A fitted `data.preprocess` is shared through `run`. `last_epoch` is for a final model.
        """
        if trial in self.findings and (refusal := self.findings[trial].refusal):
            raise InputError(*refusal)
        own = self.bare_fold(trial, fold, last_epoch)
        if own.config.data.preprocess:
            own = replace(own, trial=own.trial.with_inputs(self._transformed(own, run)))
        return own if own.config.fit else replace(own, scalings=own.trial.source.fit(own.rows.train))

    def bare_fold(self, trial: int, fold: FoldId, last_epoch: int | None = None) -> Fold:
        """Return a fold without its preprocessing: enough to count its batches and shards."""
        return _bare_fold(self.trials[trial], self.splits, fold, last_epoch)

    def members(self, trial: int, fold: FoldId) -> list[FoldId]:
        return _members(self.trials[trial], self.splits, fold)

    def _transformed(self, fold: Fold, run: RunFolder | None) -> Transformed:
        trial, rows = fold.trial, fold.rows
        fit = functools.partial(fit_transformer, trial, fold.id, rows.train)
        key = key_hash([repr(trial.config.data), trial.source.description.digest, fold.id, values_digest(rows.train)])
        transformer, values = fitted_once(run, key, fit) if run else fit()
        return transformed(trial, transformer, [rows.inner, rows.held_out, self.splits.test], (rows.train, values))

    def folds_choose_length(self, trial: int) -> bool:
        """Whether the trial's final model trains for as long as its folds found best.

        A bag needs no such length. Where scores steer more than the length, it keeps inner rows instead.
        """
        config = self.trials[trial].config
        return (
            config.chooses_epoch
            and not (config.split.bag or config.regimes)
            and not self.findings[trial].follows_scores
        )

    def notes(self, number: int) -> list[str]:
        """Say what was inferred for a trial, and what its rehearsal confirmed."""
        trial = self.trials[number]
        notes = [*assumptions(trial), *self.splits.notes]
        if trial.config.split.bag:
            notes.append(
                f"Each fold is the mean of {trial.config.split.bag} members, which each choose their epoch on another "
                "part of its training rows (split.bag). Metrics score that mean; the loss is the members' average."
            )
        elif trial.config.split.inner and "split.inner" not in trial.declared:
            notes.append(
                f"Scores choose something here, so {trial.config.split.inner:.0%} of each fold's training rows are set "
                "aside for them, and the held-out rows choose nothing (split.inner)."
            )
        return notes + self.findings[number].notes

    def seen_by(self, fold: Fold) -> Seen:
        """Return all that a fold's model has learnt from: its own rows, and those of its warm start."""
        own = seen_in(fold.trial.source, np.concatenate([fold.rows.train, fold.rows.inner]))
        warm = self.warm_weights.get(fold.trial.number)
        return own | warm.seen(fold) if warm else own

    def check_warm_start(self, fold: Fold) -> str | None:
        """Refuse one that was trained on rows that will score the fold. Returns a warning if that is allowed."""
        trial, warm = fold.trial, self.warm_weights.get(fold.trial.number)
        if warm is None:
            return None
        scored = {f"that fold {fold.id} holds out": (trial.source, fold.rows.held_out)}
        if test_subset(trial) == Subset.TEST:
            scored["of the test set"] = trial.source_of(Subset.TEST), test_rows(fold, self.splits.test)
        for name, (source, rows) in scored.items():
            if found := overlap(warm.seen(fold), source, rows, trial.source.row_hashes):
                fix = (
                    "Give both runs the same folds, as split.column does, and start each fold from its own: name the "
                    "run folder, and leave warm_start.fold unset."
                )
                return refuse_overlap(trial.config, f"The warm start was trained on {found} {name}", fix, "warm_start")
        return None

    def initial_weights(self) -> dict[str, str]:
        """Return a digest of each user's model as built and of its first gradient, under a key of what decides those.

        They show a change in what the code loads by means which `opened_files` does not see.
        """
        found = {n: own.initial_weights for n, own in self.findings.items() if own.initial_weights}
        platform = current_platform() if found else None
        return {key_hash([self.identity.trial_key(n), place, platform]): digest for n, (place, digest) in found.items()}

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
    checked: CheckedConfig,
    objects: Mapping[str, Any],
    warn: Warn,
    gpu: str | None = None,
    *,
    on_gpus: bool = False,
    debug: bool = False,
    strict: bool = True,
) -> Experiment:
    """Code that fails on the CPU is rehearsed on `gpu`. With `debug`, code that crashes is rehearsed here.

    `on_gpus` says that it will train on GPUs, though this process is given none. Unless `strict`, the config's
    `train.strict` is taken to be false.
    """
    torch.set_num_threads(1)
    loader = PartLoader(checked.file.folder, objects)

    def draw(drafts: list[Trial], warn: Warn) -> Splits:
        for point in checked.sweep.extreme_points():  # so that all the code that TPE may choose is in the experiment
            for key, part in checked.config_of(point).parts():
                loader.find(part, key)
        if drafts[0].config.logging.tensorboard:
            tensorboard.check_installed()
        plain = [draft for draft in drafts if not draft.config.split.bag]
        inner = max((draft.config.split.inner or 0 for draft in plain), default=0)
        if checked.sweep.tpe and "split.inner" not in drafts[0].declared:  # a later trial may need them
            inner = DEFAULT_INNER
        # A search ranks no final model, so that has inner rows only where its own training needs them.
        of_all = any(draft.config.chooses_epoch or resolver.has_given_inner(draft) for draft in plain)
        # The members that TPE may need are drawn now, with all other rows.
        data = drafts[0].source.description
        later = [with_table_training(checked.config_of(point), data) for point in checked.sweep.extreme_points()]
        bag = max(own.split.bag or 0 for own in [*(draft.config for draft in drafts), *later])
        config = drafts[0].config.model_copy(
            update={"split": drafts[0].config.split.model_copy(update={"inner": inner, "bag": bag or None})}
        )
        splits = draw_splits(config, drafts[0].source, loader, warn, checked.sweep.count, inner_of_all=of_all)
        sklearn_preload.stop()
        return splits

    check = functools.partial(check_in_fork, gpu=gpu, debug=debug)
    resolver = Resolver(loader, check, strict=strict, on_gpus=on_gpus or gpu is not None)
    empty = Experiment(checked, loader, {}, Splits({}, NO_ROWS), resolver=resolver)
    experiment = resolver.add(empty, range(1, len(checked.trials) + 1), warn, draw)
    loader.note_lazy_imports()
    return experiment


class Resolver:
    """Makes trials of configs. It loads and checks once what several have in common."""

    def __init__(
        self,
        loader: PartLoader,
        check: Callable[[list[Fold]], list[Findings]],
        *,
        strict: bool = True,
        on_gpus: bool = False,
    ) -> None:
        self.object_digest = functools.cache(lambda name: object_digest(loader.objects[name]))
        self._loader, self._check, self._strict, self._on_gpus = loader, check, strict, on_gpus
        self._split: Split | None = None
        self._sources: dict[str, _Sources] = {}
        self._loaded: dict[str, Source] = {}  # while trials are added
        self._warm_weights: dict[str, WarmWeights] = {}
        self._findings: dict[str, Findings] = {}
        self._corrections: dict[int, dict[str, Correction]] = {}  # by trial

    def add(
        self,
        experiment: Experiment,
        numbers: Sequence[int],
        warn: Warn,
        draw: Callable[[list[Trial], Warn], Splits] | None = None,
    ) -> Experiment:
        """Return the experiment with these trials too. With `draw`, they are its first, and decide its splits.

        A trial whose checks correct its config is loaded and checked again.
        """
        for rounds_left in reversed(range(_MOST_CHECKS)):
            self._split, of_splits = None if draw else self._split, list[str]()
            drafts = [self._draft(experiment.checked, number) for number in numbers]
            splits = draw(drafts, of_splits.append) if draw else experiment.splits
            findings = self._checked(drafts, splits)
            if not rounds_left or not sum(self._correct(number, own) for number, own in findings.items()):
                break
        trials = {draft.number: findings[draft.number].applied_to(draft) for draft in drafts}
        for number, own in findings.items():
            notes = [correction.note for correction in self._corrections.get(number, {}).values()]
            findings[number] = replace(own, notes=[*notes, *own.notes])
        starts = {number: repr(trial.config.warm_start) for number, trial in trials.items() if trial.config.warm_start}
        experiment = replace(
            experiment,
            splits=splits,
            trials={**experiment.trials, **trials},
            findings={**experiment.findings, **findings},
            warm_weights={**experiment.warm_weights, **{n: self._warm_weights[key] for n, key in starts.items()}},
        )
        used = {id(trial.source) for trial in experiment.trials.values()}
        self._sources = {key: own for key, own in self._sources.items() if id(own.source) in used}
        self._loaded.clear()
        for warning in of_splits:
            warn(warning)
        self._give_warnings(experiment, list(trials), warn)
        return experiment

    def has_given_inner(self, trial: Trial) -> bool:
        return "split.inner" in {*trial.declared, *self._corrections.get(trial.number, ())}

    def _draft(self, checked: CheckedConfig, number: int) -> Trial:
        """Return a trial with all its defaults filled in, but for those that its checks find."""
        given, loader = checked.trials[number - 1], self._loader
        declared = frozenset(flatten(given.model_dump(exclude_unset=True, exclude_none=True)))
        if _has_binary_loss(given, loader) and "loss.targets" not in declared:
            given = given.with_values({"loss.targets": "like_output"})
        given = _corrected(
            given if self._strict else given.with_values({"train.strict": False}), self._corrections.get(number, {})
        )
        given = with_table_inputs(given)
        given = with_table_training(given, self._source(given).description)
        key, source = source_key(given), self._source(given)
        self._split = self._split or resolve_split(given.split, source.description)
        # Halving ranks a `fit` by its own logs.
        is_ranked = (checked.sweep.tpe if given.fit else checked.sweep.is_adaptive) and not given.split.nested
        inner = 1 / given.split.bag if given.split.bag else given.split.inner
        if inner is None:
            inner = DEFAULT_INNER if given.chooses_epoch or is_ranked else 0.0
        split = self._split.model_copy(update={"inner": inner, "bag": given.split.bag})
        config = resolve(given, source, loader, split, prunes=bool(checked.sweep.pruning))
        if key not in self._sources:
            self._sources[key] = _with_test_file(config, source, loader)
        if len({own.source.description.rows for own in self._sources.values()}) > 1:
            raise InputError("The trials' data differ in their number of rows, so they cannot share folds.", "grid")
        test_source = self._sources[key].test
        trial = load_trial(number, config, source, test_source, loader)
        if trial.new_loss and given.metrics is None:  # the classes' weights are likely in the loss
            config = resolve(given.with_values({"metrics": []}), source, loader, split)
            trial = load_trial(number, config, source, test_source, loader)
        check_metrics_are_clear(trial)
        if config.data.preprocess:
            skops_io()  # once, for all the processes that are forked from this one
        if config.fit:
            check_fit(trial)
        if config.warm_start and repr(config.warm_start) not in self._warm_weights:
            self._warm_weights[repr(config.warm_start)] = load_warm_weights(config.warm_start, loader.folder)
        return replace(trial, declared=declared, on_gpus=self._on_gpus)

    def _source(self, config: Config) -> Source:
        key = source_key(config)
        if key not in self._sources and key not in self._loaded:
            self._loaded[key] = load_source(config, self._loader)
        return self._sources[key].source if key in self._sources else self._loaded[key]

    def _checked(self, drafts: list[Trial], splits: Splits) -> dict[int, Findings]:
        first = next((fold for fold in splits.folds if fold.number), ALL)
        keys = {draft.number: _check_key(draft.config) + repr(sorted(draft.declared)) for draft in drafts}
        unchecked = {keys[draft.number]: draft for draft in drafts[::-1] if keys[draft.number] not in self._findings}
        folds = [_bare_fold(draft, splits, _members(draft, splits, first)[0]) for draft in unchecked.values()]
        self._findings |= zip(unchecked, self._check(folds), strict=True)
        return {number: self._findings[key] for number, key in keys.items()}

    def _correct(self, number: int, findings: Findings) -> bool:
        """Return whether there is a new correction."""
        made = self._corrections.setdefault(number, {})
        new = {key: own for key, own in findings.corrections.items() if key not in made or made[key].value != own.value}
        made |= new
        return bool(new)

    def _give_warnings(self, experiment: Experiment, numbers: list[int], warn: Warn) -> None:
        concerned: dict[str, list[int]] = {}
        of_data = {id(own.source): own.warnings for own in self._sources.values()}
        for number in numbers:
            trial = experiment.trials[number]
            for warning in (
                *of_data[id(trial.source)],
                *group_warnings(trial),
                *experiment.findings[number].warnings,
                *evaluation_limit_warnings(trial, experiment.splits),
            ):
                concerned.setdefault(warning, []).append(number)
        for warning, own in concerned.items():
            whose = f"{'Trials' if len(own) > 1 else 'Trial'} {listing(own)}: "
            warn(warning if len(own) == len(numbers) else whose + warning)


class _Sources(NamedTuple):
    source: Source
    test: Source | None
    warnings: list[str]


def _with_test_file(config: Config, source: Source, loader: PartLoader) -> _Sources:
    """Refuses a test file that shares rows or groups with the data."""
    test = load_test_source(config, source, loader)
    warnings = [*source.warnings, *(test.warnings if test else ())]
    if test is not None and test.description.has_targets:
        seen = seen_in(source, source.description.labelled)
        if found := overlap(seen, test, test.description.labelled, source.row_hashes):
            problem, fix = f"The training data has {found} of the test file", "Remove them from one of the two."
            warnings.append(refuse_overlap(config, problem, fix, "split.test"))
    return _Sources(source, test, list(dict.fromkeys(warnings)))


def _members(trial: Trial, splits: Splits, fold: FoldId) -> list[FoldId]:
    return splits.members(fold) if trial.config.split.bag and not fold.member else [fold]


def _bare_fold(trial: Trial, splits: Splits, fold: FoldId, last_epoch: int | None = None) -> Fold:
    rows = splits.rows(fold, with_inner=bool(trial.config.split.inner) and last_epoch is None)
    weights = trial.source.description.weights
    mean_weight = 1.0 if weights is None else float(weights[rows.train].mean()) or 1.0
    return Fold(trial, fold, rows, [], mean_weight=mean_weight, last_epoch=last_epoch)


def _has_binary_loss(config: Config, loader: PartLoader) -> bool:
    """Torch's own say what the task is before the data is read. Any other shows in the rehearsal."""
    found = loader.find(config.loss, "loss") if config.loss and not config.loss.is_built_in else None
    functions = functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits
    kind = found if isinstance(found, type) else type(found)
    return config.data.task != "regression" and (
        kind in (nn.BCELoss, nn.BCEWithLogitsLoss) or any(found is own for own in functions)
    )


def _corrected(config: Config, corrections: Mapping[str, Correction]) -> Config:
    values = {key: own.value for key, own in corrections.items()}
    types = {
        key.removeprefix(_TYPES): values.pop(key) for key in list(values) if key.startswith(_TYPES)
    }  # names have dots
    values |= {"data.input_types": config.data.input_types | types} if types else {}
    return config.with_values(values) if values else config


def _check_key(config: Config) -> str:
    """Trials that differ only in their seed and in their optimizers' rates share their checks."""
    steppers = [(key, part.name) for key, part in config.parts() if "optimizer" in key or key == "schedule"]
    phases = [(phase.name, phase.layers, phase.loss, phase.optimizer.args) for phase in config.phases]
    train, scoring = config.train.model_dump(exclude={"epochs"}), (config.metrics, config.evaluation)
    rules = [rule.model_dump(exclude={"lr_factor", "gradient_factor", "decay_factor"}) for rule in config.layers]
    stepping = steppers, config.optimizer.args, phases, rules
    return repr(
        (
            source_key(config),
            config.data.preprocess,
            config.model,
            config.fit,
            train,
            scoring,
            config.sampler,
            stepping,
            config.split.inner,
        )
    )


def source_key(config: Config) -> str:
    """Trials share their data wherever the settings that shape it agree."""
    kind = config.model.is_built_in, config.model.name == "table"
    of_model = kind, config.model.lightning, config.has_own_steps, bool(config.fit)
    data = config.data.model_dump(exclude={"preprocess"}), bool(config.data.preprocess)
    return repr((data, config.loss, of_model, config.sequences, config.is_streaming))


def load_test_source(config: Config, source: Source, loader: PartLoader) -> Source | None:
    if not isinstance(config.split.test, str):
        return None
    if config.data.dataset is not None:
        raise InputError("A test file needs data from arrays. With a Dataset, set a fraction.", "split.test")
    location, data = locate(config.split.test, loader, "split.test"), source.description
    config = with_conventions(config, source.conventions) if isinstance(source, ArraySource) else config
    return load_like(location, config, loader, data.input_shapes, data.targets, key="split.test", labelled=None)


def check_fold(fold: Fold) -> None:
    """Refuse a fold that cannot be trained as configured."""
    config = fold.config
    is_asked = config.train.drop_last and "train.drop_last" in fold.trial.declared
    if is_asked and len(fold.rows.train) < config.train.batch_size:
        raise InputError(
            f"Fold {fold.id} has {counted(fold.rows.train, 'training row')}, fewer than one batch, and "
            "train.drop_last would drop them all. Lower train.batch_size.",
            "train.drop_last",
        )
    check_validation_rows(fold, steers=config.chooses_epoch)


def check_validation_rows(fold: Fold, *, steers: bool) -> None:
    """`steers` says whether scores on validation rows choose the epoch or the rate."""
    config = fold.config
    if steers and fold.id == ALL and not (len(fold.rows.inner) or fold.last_epoch):
        raise InputError(
            "Fold all holds no row out, so no score can steer it. Set split.inner above 0, or remove the regimes and "
            "any scheduler that follows a score.",
            "split.inner",
        )
    if steers and config.evaluation.every > config.train.epochs:
        message = "evaluation.every is above train.epochs, so no epoch could be chosen. Lower it."
        raise InputError(message, "evaluation.every")
