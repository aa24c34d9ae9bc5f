"""From a checked config to an experiment that is ready to train. Bad input is found here, before any worker."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from parallel_trainer.checks.assumptions import assumptions, doubts, evaluation_limit_doubt
from parallel_trainer.checks.data import duplicates_doubt, name_doubts
from parallel_trainer.checks.findings import Findings
from parallel_trainer.checks.rehearsal.rehearse import Verdict, needs_rehearsal, rehearse, try_channels_last
from parallel_trainer.config.keys import interpolation_warnings
from parallel_trainer.config.loading import CheckedConfig
from parallel_trainer.config.schema import Config
from parallel_trainer.data import sklearn_preload
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.folds import ALL, NO_ROWS, FoldId, Splits
from parallel_trainer.data.loading import load_like, load_source, locate, with_conventions
from parallel_trainer.data.source import Source
from parallel_trainer.data.splits import draw_splits, resolve_split
from parallel_trainer.experiment.warm_start import WarmWeights, load_warm_weights
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.storage.fold import tensorboard
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, listing
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.resolving import resolve
from parallel_trainer.training.fold.trial import Trial, load_trial


@dataclass
class _Shared:
    """What trials have in common, by the settings that decide it."""

    sources: dict[str, tuple[Source, Source | None]] = field(default_factory=dict)
    warm_weights: dict[str, WarmWeights] = field(default_factory=dict)
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    findings: dict[str, Findings] = field(default_factory=dict)
    doubts: dict[int, list[str]] = field(default_factory=dict)  # by the id of a source


@dataclass
class Experiment:
    checked: CheckedConfig
    loader: PartLoader
    trials: dict[int, Trial]
    splits: Splits
    warm_weights: dict[int, WarmWeights] = field(default_factory=dict)
    findings: dict[int, Findings] = field(default_factory=dict)  # of the trials that were rehearsed
    meets_onednn_fault: set[int] = field(default_factory=set)  # the trials whose memory format that fault bears on
    diverts_convolutions: bool = False  # whether the guard against it may act in training
    gpu: str | None = None  # where code that fails on the CPU is rehearsed
    shared: _Shared = field(default_factory=_Shared)

    @property
    def first_trials(self) -> list[Trial]:
        """Those that the config alone decides, and that make its identity. TPE proposes more."""
        sweep = self.checked.sweep
        return [trial for number, trial in self.trials.items() if not sweep.tpe or number <= sweep.grid_size]

    def fold(self, trial: int, fold: FoldId) -> Fold:
        """Raises the refusal of the trial's rehearsal, so that the other trials can go on."""
        if trial in self.findings and (refusal := self.findings[trial].refusal):
            raise InputError(*refusal)
        rows = self.splits.folds[fold]
        return Fold(self.trials[trial], fold, rows, self.trials[trial].source.fit(rows.train))

    def bare_fold(self, trial: int, fold: FoldId) -> Fold:
        """Return a fold without its preprocessing: enough to count its batches and shards."""
        return Fold(self.trials[trial], fold, self.splits.folds[fold], [])

    def update(self, number: int, section: str, **values: Any) -> None:
        """Fill in settings of one section of a trial's config."""
        config = self.trials[number].config
        changed = getattr(config, section).model_copy(update=values)
        self.trials[number] = replace(self.trials[number], config=config.model_copy(update={section: changed}))

    def notes(self, number: int) -> list[str]:
        """Say what was inferred for a trial, and what its rehearsal confirmed."""
        trial = self.trials[number]
        ordered = ["The given folds follow time, so the splits within them do too (split.ordered)."]
        rehearsed = self.findings[number].notes if number in self.findings else []
        return [*assumptions(trial), *ordered * self.splits.is_ordered, *rehearsed]


def prepare(
    checked: CheckedConfig, objects: Mapping[str, Any], warn: Callable[[str], None], gpu: str | None = None
) -> Experiment:
    """Code that fails on the CPU is rehearsed on `gpu`."""
    torch.set_num_threads(1)
    loader, numbers = PartLoader(checked.file.folder, objects), range(1, len(checked.trials) + 1)
    experiment = Experiment(checked, loader, {}, Splits({}, NO_ROWS), gpu=gpu)
    _load(experiment, numbers, warn)
    for point in checked.sweep.extreme_points():  # so that all the code that TPE may choose is part of the experiment
        for key, part in checked.config_of(point).parts():
            loader.find(part, key)
    first = experiment.trials[1]
    if first.config.logging.tensorboard:
        tensorboard.check_installed()
    experiment.splits = draw_splits(first.config, first.source, loader, warn, checked.sweep.count)
    sklearn_preload.stop()
    _try_out(experiment, numbers, warn)
    loader.note_lazy_imports()
    return experiment


def add_trials(
    experiment: Experiment, points: list[dict[str, Any]], numbers: Iterable[int], warn: Callable[[str], None]
) -> list[int]:
    """Prepare those of `numbers` that are new, and return them. `points` has the settings of all trials so far."""
    experiment.checked = experiment.checked.with_points(points)
    if new := sorted(set(numbers) - experiment.trials.keys()):
        _load(experiment, new, warn)
        _try_out(experiment, new, warn)
    return new


def _load(experiment: Experiment, numbers: Sequence[int], warn: Callable[[str], None]) -> None:
    loader, trials, sources, warm = (
        experiment.loader,
        experiment.trials,
        experiment.shared.sources,
        experiment.shared.warm_weights,
    )
    for number in numbers:
        key = source_key(given := experiment.checked.trials[number - 1])
        source = sources[key][0] if key in sources else load_source(given, loader)
        split = trials[1].config.split if trials else resolve_split(given.split, source.description)
        config = resolve(given, source, loader).model_copy(update={"split": split})
        if key not in sources:
            sources[key] = source, load_test_source(config, source, loader)
            for warning in [warning for one in sources[key] if one for warning in one.warnings]:
                warn(warning)
        trials[number] = load_trial(number, config, *sources[key], loader)
        if trials[number].new_loss and given.metrics is None:  # the classes' weights are likely in the loss
            config = resolve(given.model_copy(update={"metrics": []}), source, loader).model_copy(
                update={"split": split}
            )
            trials[number] = load_trial(number, config, *sources[key], loader)
        if config.warm_start:
            if repr(config.warm_start) not in warm:
                warm[repr(config.warm_start)] = load_warm_weights(config.warm_start, loader.folder)
            experiment.warm_weights[number] = warm[repr(config.warm_start)]
    if len({trial.source.description.rows for trial in trials.values()}) > 1:
        raise InputError("The trials' data differ in their number of rows, so they cannot share folds.", "grid")


def _try_out(experiment: Experiment, numbers: Sequence[int], warn: Callable[[str], None]) -> None:
    _choose_memory_formats(experiment, numbers)
    _rehearse(experiment, numbers)
    _give_warnings(experiment, numbers, warn)


def _choose_memory_formats(experiment: Experiment, numbers: Sequence[int]) -> None:
    verdicts = experiment.shared.verdicts
    for number in numbers:
        config, fold = experiment.trials[number].config, experiment.bare_fold(number, ALL)
        train = config.train
        layout = train.channels_last, train.precision
        key = repr((config.model, config.data, config.sequences, config.layers, config.phases, layout))
        if key not in verdicts:
            if config.model.is_built_in:  # it checks its arguments as it is built. The user's own may be slow
                fold.build_model()
            verdicts[key] = Verdict.NOT_USABLE if train.channels_last is False else try_channels_last(fold)
        meets_fault, is_float32 = verdicts[key] == Verdict.MEETS_FAULT, train.precision == "float32"
        if train.channels_last is not None:
            experiment.diverts_convolutions |= meets_fault and is_float32
            continue
        is_usable = verdicts[key] == Verdict.WORKS or (meets_fault and not is_float32)
        experiment.update(number, "train", channels_last=is_usable)
        if meets_fault:
            experiment.meets_onednn_fault.add(number)


def _rehearse(experiment: Experiment, numbers: Sequence[int]) -> None:
    """Trials that differ only in how their weights are stepped share a rehearsal."""
    alike: dict[str, list[int]] = {}
    for trial in (experiment.trials[number] for number in numbers):
        if needs_rehearsal(trial):
            config, train = trial.config, trial.config.train.model_copy(update={"epochs": 1})
            phases = [(phase.name, phase.layers, phase.loss) for phase in config.phases]
            scoring = config.metrics, config.evaluation
            key = repr((source_key(config), config.model, phases, train, scoring, config.sampler))
            alike.setdefault(key, []).append(trial.number)
    first_fold, known = next(fold for fold in experiment.splits.folds if fold != ALL), experiment.shared.findings
    folds = {key: experiment.bare_fold(own[0], first_fold) for key, own in alike.items() if key not in known}
    known |= zip(folds, rehearse(list(folds.values()), experiment.gpu), strict=True)
    experiment.findings |= {number: known[key] for key, own in alike.items() for number in own}
    for number in numbers:
        trial = experiment.trials[number]
        if trial.config.model.returns is None and trial.config.data.task != "regression":
            returns = "logits" if trial.config.model.is_built_in else experiment.findings[number].returns
            experiment.update(number, "model", returns=returns)
        if trial.config.model.class_axis is None and number in experiment.findings:
            experiment.update(number, "model", class_axis=experiment.findings[number].class_axis)


def _give_warnings(experiment: Experiment, numbers: Sequence[int], warn: Callable[[str], None]) -> None:
    concerned: dict[str, list[int]] = {}
    of_data = experiment.shared.doubts
    for number in numbers:
        trial, given = experiment.trials[number], experiment.checked.trials[number - 1]
        if id(trial.source) not in of_data:
            names = name_doubts(trial, classes_are_listed=given.data.classes is not None)
            of_data[id(trial.source)] = [*names, *duplicates_doubt(trial, experiment.splits)]
        unfilled = interpolation_warnings(given.model_dump(exclude_defaults=True))
        rehearsed = experiment.findings[number].warnings if number in experiment.findings else []
        cut = evaluation_limit_doubt(trial, experiment.splits)
        for warning in (*(text for _, text in unfilled), *of_data[id(trial.source)], *doubts(trial), *rehearsed, *cut):
            concerned.setdefault(warning, []).append(number)
    for warning, own in concerned.items():
        warn(f"Trial{'s' * (len(own) > 1)} {listing(own)}: " * (len(own) < len(numbers)) + warning)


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
