"""Which of the wrong results that docs/upgrading.md lists an earlier release gave an experiment."""

from collections.abc import Iterator
from contextlib import suppress

from parallel_trainer.data.dataset_source import DatasetSource
from parallel_trainer.experiment.experiment import Experiment
from parallel_trainer.objectives.conventions import TruthFirst
from parallel_trainer.optim.rules import Rates
from parallel_trainer.optim.torch_scheduler import TorchScheduler
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.fold.fold import Fold


def corrections(experiment: Experiment) -> list[str]:
    """Return phrases that complete "an earlier release, which …"."""
    found: list[str] = []
    for number in experiment.trials:
        found += _of_fold(experiment.bare_fold(number, next(iter(experiment.splits.folds))))
        if (findings := experiment.findings.get(number)) and findings.has_compiled_batch_norm:
            found.append("kept wrong running statistics in a compiled BatchNorm")
        if findings and findings.refusal:
            found.append(f"trained code that is now refused ({findings.refusal[0]})")
    if experiment.diverts_convolutions:
        found.append("could corrupt the gradients of this model's strided 1×1 convolutions")
    return list(dict.fromkeys(found))


def _of_fold(fold: Fold) -> Iterator[str]:
    trial, config = fold.trial, fold.config
    if config.model.returns not in (None, "logits", "raw"):
        yield "took this model's outputs for logits"
    if config.model.class_axis == -1:
        yield "looked for this model's classes on axis 1"
    if any(isinstance(function, TruthFirst) for function in [trial.loss, *(own for _, own in trial.metrics)]):
        yield "swapped the arguments of a loss or metric that takes the targets first"
    if config.chooses_epoch and config.train.epochs % config.evaluation.every:
        yield "never took the last epoch for the best"
    dataset = trial.source if isinstance(trial.source, DatasetSource) else None
    if dataset and (dataset.warnings or dataset.description.listed_strata is not None):
        yield "took the classes from a list that the Dataset's items contradict"
    if trial.scheduler is not None:
        with suppress(InputError):
            steps = config.train.epochs * fold.batches_per_epoch
            if TorchScheduler(config, Rates(0.1, 0.9, 0.0), steps, trial.scheduler).is_found_to_count_steps:
                yield "stepped this scheduler once an epoch"
