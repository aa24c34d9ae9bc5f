"""Says what the trainer inferred from the data and from the user's parts, and refuses what it cannot infer."""

from collections.abc import Iterator

import numpy as np

from parallel_trainer.checks.findings import Findings
from parallel_trainer.config.built_in import ONE_CLASS_METRICS
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.folds import Splits
from parallel_trainer.objectives.conventions import ScikitLearnMetric
from parallel_trainer.runtime.arrays import is_lost_in_float32
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, listing
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.gradients.whole_batch_loss import most_rows
from parallel_trainer.training.passes.metrics import takes_weights


def summarise_data(trial: Trial) -> str:
    """Say what was inferred from the data."""
    data, config = trial.source.description, trial.config
    loss = f"loss {config.loss.name}" if config.loss else "a LightningModule's steps"
    loss = f"phases {listing(phase.name for phase in config.phases)}" if config.phases else loss
    loss = f"fit {config.fit.name.strip('<>')}" if config.fit else loss
    shapes = " and ".join("×".join(map(str, shape)) or "1" for shape in data.input_shapes)
    if data.input_shapes and len(data.input_shapes[0]) > 1:
        shapes += f", channels {data.channels}"
    if config.data.categorical:
        shapes += f" (categories: {listing(config.data.categorical)})"
    if config.model.lightning and data.targets.values is None and not (data.targets.shape or config.data.classes):
        task = "batches as they are"
    elif data.targets.has_events:
        task = "times and events"
    elif not config.data.target_names:
        task = "no targets"
    elif data.targets.classes:
        task = f"{data.targets.task} ({listing(data.targets.classes, limit=12)})"
    else:
        task = data.targets.task
    rows = counted(data.rows, "row") + (f" of {shapes}" if shapes else "")
    return f"Data: {rows}; {task}; {loss}; {config.split.kind} split."


def assumptions(trial: Trial) -> Iterator[str]:
    config, classes = trial.config, trial.source.description.targets.classes or ()
    if titles := _scoring_one_class(trial):
        yield f"The positive class of {listing(titles)} is {classes[trial.scoring.positive]!r} (data.positive)."
    if unweighted := [metric.title for metric, _ in trial.metrics if config.data.weights and not metric.weighted]:
        yield f"data.weights does not count for {listing(unweighted)}."
    for source, whose in ((trial.source, "the folds"), (trial.test_source, "the test set")):
        yield from source.description.notes if source else ()
        if source and (rows := source.description.unlabelled) is not None:
            yield f"Left out of {whose}, for want of a target: {counted(rows, 'row')} ({listing(rows)})."
    if trial.source.description.targets.has_missing:
        yield "Where a row lacks some of its targets, the built-in losses and metrics take the others."
    targets = trial.source.description.targets
    if targets.strata is not None and (ignored := int((targets.strata == targets.ignore_index).sum())):
        yield (
            f"The label {targets.ignore_index} leaves {counted(ignored, 'row')} out of the loss and the metrics "
            "(loss.args.ignore_index). If it is a class, list all in data.classes."
        )
    if config.data.permute_targets is not None:
        yield "The targets are shuffled, so the scores are those of chance (data.permute_targets)."
    if config.fit:
        return
    if config.has_own_steps and not trial.metrics:
        yield "There are no metrics, so the model's forward is not called on held-out rows, and no outputs are kept."
    elif config.model.returns == "raw":
        yield "The model's outputs are no class scores, so predictions are those outputs as they are (model.returns)."
    elif config.model.returns and not config.model.is_built_in:
        yield f"The model's outputs are read as {config.model.returns.replace('_', '-')} (model.returns)."
    elif not config.model.is_built_in and config.data.task != "regression":
        yield "The model's outputs are assumed to be logits. If they are not, set model.returns."
    if config.model.class_axis:
        axis = "their last axis" if config.model.class_axis == -1 else "axis 1"
        yield f"The outputs' classes are read from {axis} (model.class_axis)."
    if config.model.is_built_in or config.data.preprocess or not isinstance(trial.source, ArraySource):
        return
    for entry in trial.source.inputs:
        if entry.is_float and entry.values.dtype == bool:
            yield f'The model gets the booleans of "{entry.names[0]}" as floats (data.input_types).'
        if entry.as_codes:
            yield f"The model gets {listing(entry.names)} as an argument of codes, where 0 is unknown."
        elif entry.categories:
            yield f"The model gets {listing(entry.categories)} one-hot. For nn.Embedding, set data.encode_categories."


def evaluation_limit_warnings(trial: Trial, splits: Splits) -> Iterator[str]:
    limit = most_rows(trial.config) if trial.config.joins_shards else None
    if not limit:
        return
    tested = trial.test_source.description.rows if trial.test_source else len(splits.test)
    rows = max(tested, *(len(side) for own in splits.folds.values() for side in (own.held_out, own.inner)))
    if rows > limit:
        yield (
            f"Up to {rows:,} rows are scored at once, but the loss sees at most {limit:,}, so it is the mean over "
            "equal parts of them. Training and the metrics are not affected. To have it see all, raise loss.max_rows."
        )


def group_warnings(trial: Trial) -> Iterator[str]:
    groups = trial.source.description.groups
    if (
        groups is not None
        and groups.dtype.kind == "f"
        and np.abs(groups).max() >= 2 ** (np.finfo(groups.dtype).nmant + 1)
    ):
        yield "The groups are floats too large to hold every digit, so some may have become one. Store them as text."


def check_precision(trial: Trial, findings: Findings) -> None:
    config, source = trial.config, trial.source
    if not isinstance(source, ArraySource) or config.train.precision == "float64":
        return
    problem = "so large beside their spread that float32 loses their differences."
    if source.rounds_targets:
        fix = "Set data.normalize_targets to standard, or train.precision to float64."
        findings.fault(f"The targets are {problem} {fix}", "data.targets")
    for entry in source.inputs:
        if config.data.normalize == "none" and entry.is_float and is_lost_in_float32(entry.values):
            fix = "Set data.normalize to standard, or train.precision to float64."
            findings.fault(f"Values of {listing(entry.names)} are {problem} {fix}", "data.inputs")


def check_metrics_are_clear(trial: Trial) -> None:
    """Refuse a metric that would have to guess its positive class, or to ignore the rows' weights."""
    titles = _scoring_one_class(trial)
    if titles and not trial.scoring.knows_positive:
        first, second = trial.source.description.targets.classes or ()
        raise InputError(
            f"The labels do not say which class is positive, for {listing(titles)}. Set data.positive to the event of "
            f"interest: {first!r} or {second!r}.",
            "data.positive",
        )
    for at, (metric, function) in enumerate(trial.metrics):
        if trial.config.data.weights and metric.weighted and not takes_weights(metric, function):
            raise InputError(
                f"{metric.title} cannot take data.weights, which the other scores do. Give it a parameter `weights` or "
                "`sample_weight`, or set its `weighted` to false.",
                f"metrics.{at}",
            )


def _scoring_one_class(trial: Trial) -> list[str]:
    targets = trial.source.description.targets
    if targets.task != "classification" or len(targets.classes or ()) != 2:
        return []
    return [
        metric.title
        for metric, function in trial.metrics
        if metric.name in ONE_CLASS_METRICS or (isinstance(function, ScikitLearnMetric) and function.scores_one_class)
    ]
