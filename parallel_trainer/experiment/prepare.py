"""From a checked config to an experiment that is ready to train. Bad input is found here, before any worker."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from parallel_trainer import sklearn_preload
from parallel_trainer.config.loading import CheckedConfig
from parallel_trainer.config.schema import Config
from parallel_trainer.data.loading import load_like, load_source, locate, warnings_of
from parallel_trainer.data.source import Source
from parallel_trainer.data.splitting.folds import ALL, FoldId, Splits
from parallel_trainer.data.splitting.splits import draw_splits, resolve_split
from parallel_trainer.errors import InputError
from parallel_trainer.experiment.warm_start import WarmWeights, load_warm_weights
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.runs import tensorboard
from parallel_trainer.text import counted, listing
from parallel_trainer.training.fold import Fold
from parallel_trainer.training.model.channels_last import Verdict, try_channels_last
from parallel_trainer.training.trial import Trial, load_trial, resolve


@dataclass
class Experiment:
    checked: CheckedConfig
    loader: PartLoader
    trials: dict[int, Trial]
    splits: Splits
    warm_weights: dict[int, WarmWeights] = field(default_factory=dict)
    kept_channels_first: set[int] = field(default_factory=set)  # the trials that a oneDNN fault keeps so

    def fold(self, trial: int, fold: FoldId) -> Fold:
        rows = self.splits.folds[fold]
        return Fold(self.trials[trial], fold, rows, self.trials[trial].source.fit(rows.train))

    def outline(self, trial: int, fold: FoldId) -> Fold:
        """Return a fold without its preprocessing: enough to count its batches and shards."""
        return Fold(self.trials[trial], fold, self.splits.folds[fold], [])

    def set_channels_last(self, number: int, channels_last: bool) -> None:
        config = self.trials[number].config
        train = config.train.model_copy(update={"channels_last": channels_last})
        self.trials[number] = replace(self.trials[number], config=config.model_copy(update={"train": train}))


def prepare(checked: CheckedConfig, objects: Mapping[str, Any], warn: Callable[[str], None]) -> Experiment:
    torch.set_num_threads(1)
    loader = PartLoader(checked.file.folder, objects)
    sources: dict[str, tuple[Source, Source | None]] = {}
    warm: dict[str, WarmWeights] = {}
    trials: dict[int, Trial] = {}
    for number, given in enumerate(checked.trials, 1):
        key = source_key(given)
        source = sources[key][0] if key in sources else load_source(given, loader)
        split = trials[1].config.split if trials else resolve_split(given.split, source.description)
        config = resolve(given, source, loader).model_copy(update={"split": split})
        if key not in sources:
            sources[key] = source, load_test_source(config, source, loader)
            for warning in (*warnings_of(source), *warnings_of(sources[key][1])):
                warn(warning)
        trials[number] = load_trial(number, config, *sources[key], loader)
        if config.warm_start and repr(config.warm_start) not in warm:
            warm[repr(config.warm_start)] = load_warm_weights(config.warm_start, loader.folder)
    first = trials[1]
    if len({trial.source.description.rows for trial in trials.values()}) > 1:
        raise InputError("The trials' data differ in their number of rows, so they cannot share folds.", "grid")
    if first.config.logging.tensorboard:
        tensorboard.check_installed()
    splits = draw_splits(first.config, first.source, loader, warn)
    sklearn_preload.stop()
    by_trial = {n: warm[repr(trial.config.warm_start)] for n, trial in trials.items() if trial.config.warm_start}
    experiment = Experiment(checked, loader, trials, splits, by_trial)
    _choose_memory_formats(experiment)
    return experiment


def _choose_memory_formats(experiment: Experiment) -> None:
    verdicts: dict[str, Verdict] = {}
    for number, trial in experiment.trials.items():
        config, fold = trial.config, experiment.outline(number, ALL)
        train = config.train
        key = repr((config.model, config.data, config.sequences, config.layers, train.channels_last, train.precision))
        if key not in verdicts:
            if config.model.is_built_in:  # it checks its arguments as it is built. The user's own may be slow
                fold.build_model()
            verdicts[key] = try_channels_last(fold) if train.channels_last is None else Verdict.FAILS
        if train.channels_last is None:
            experiment.set_channels_last(number, verdicts[key] == Verdict.SUITS)
        if verdicts[key] == Verdict.UNSAFE:
            experiment.kept_channels_first.add(number)


def source_key(config: Config) -> str:
    """Trials share their data wherever the settings that shape it agree."""
    return repr((config.data, config.loss, config.model.is_built_in, config.sequences, config.is_streaming))


def load_test_source(config: Config, source: Source, loader: PartLoader) -> Source | None:
    if not isinstance(config.split.test, str):
        return None
    if config.data.dataset is not None:
        raise InputError("A test file needs data from arrays. With a Dataset, set a fraction.", "split.test")
    location, data = locate(config.split.test, loader, "split.test"), source.description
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
    if config.chooses_epoch and fold.id == ALL and not config.split.inner:
        raise InputError(
            "Fold all holds no row out, so nothing can choose its epoch. Set split.inner, or fix train.epochs "
            "and remove early_stopping and evaluation.report.",
            "split.inner",
        )
    if config.chooses_epoch and config.evaluation.every > config.train.epochs:
        message = "evaluation.every is above train.epochs, so no epoch could be chosen. Lower it."
        raise InputError(message, "evaluation.every")


def summarise_data(trial: Trial) -> str:
    """Say what was inferred from the data."""
    data, config = trial.source.description, trial.config
    assert config.loss is not None
    shapes = " and ".join("×".join(map(str, shape)) or "1" for shape in data.input_shapes)
    if data.input_shapes and len(data.input_shapes[0]) > 1:
        shapes += f", channels {data.channels}"
    if config.data.categorical:
        shapes += f" (categories: {listing(config.data.categorical)})"
    task = (
        f"{data.targets.task} ({listing(data.targets.classes, limit=12)})"
        if data.targets.classes
        else data.targets.task
    )
    rows = counted(data.rows, "row") + (f" of {shapes}" if shapes else "")
    return f"Data: {rows}; {task}; loss {config.loss.name}; {config.split.kind} split."
