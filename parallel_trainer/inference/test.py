"""`test`: scores saved models, without training and without writing anything."""

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import ValidationError

from parallel_trainer.checks.leaks import overlap, refuse_overlap
from parallel_trainer.config.built_in import LOGGED
from parallel_trainer.config.loading import explain
from parallel_trainer.config.schema import Config
from parallel_trainer.data.folds import NO_ROWS
from parallel_trainer.data.row_hashes import Seen
from parallel_trainer.data.source import Source
from parallel_trainer.execution.bags import bag_result
from parallel_trainer.inference.new_data import NewRows
from parallel_trainer.inference.saved_models import SavedModel, SavedModels, SavedRun
from parallel_trainer.interface.events import Emit
from parallel_trainer.interface.requests import ModelRequest
from parallel_trainer.interface.results import FoldResult, MeanScores, MetricValues, RunResult
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.storage.files.tensors import read_seen
from parallel_trainer.storage.results.pooling import mean_of
from parallel_trainer.storage.results.summary import summarise
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.resolving import check_metrics
from parallel_trainer.training.fold.trial import Trial, load_trial
from parallel_trainer.training.loop.evaluate import Evaluation, MeanEvaluation, Scores, score, test_rows, test_subset
from parallel_trainer.training.passes.metrics import outputs_warning
from parallel_trainer.training.types.shards import Subset

Epoch = int | Literal["best"] | None

_IF_MOVED = "If it has moved, add --set data.path=FILE. To score other rows, use --data FILE."


def test_models(request: ModelRequest, epoch: Epoch, data: NewRows | None, emit: Emit) -> RunResult:
    """Score each fold's held-out rows and the test set or, if `data` is given, that as the test set."""
    others = {key: value for key, value in request.overrides.items() if key != "metrics"}
    saved = SavedRun(replace(request, overrides=others), emit)
    results, held_out, tested = [], dict[int | str, MeanEvaluation](), MeanEvaluation()
    for own in saved.trials:
        models = [_at_epoch(own, model, epoch) for model in own.models]
        each = _scored(saved, own, _trial(saved, own, models, data, request.overrides), models, is_new=data is not None)
        for label, members in itertools.groupby(each, lambda scored: scored[0].id.label):
            bag, ended = (MeanEvaluation(), MeanEvaluation()), []
            for fold, result, scores in members:
                ended.append(
                    replace(result, optimistic=result.optimistic or (epoch == "best" and not own.config.split.inner))
                )
                if _can_be_averaged(scores.test):
                    tested.add(fold, Subset.TEST, scores.test, own.weight / len(models))
                if len(saved.trials) > 1 and not saved.is_ensemble and _can_be_averaged(scores.held_out):
                    held_out.setdefault(label, MeanEvaluation()).add(fold, Subset.HELD_OUT, scores.held_out)
                if fold.id.member:
                    bag[0].add(fold, Subset.HELD_OUT, scores.held_out)
                    bag[1].add(fold, Subset.TEST, scores.test)
            results.append(
                bag_result(ended, Scores(*(mean.evaluation() for mean in bag))) if fold.id.member else ended[0]
            )
    summary, count = summarise(saved.run, results), sum(len(own.models) for own in saved.trials)
    by_fold = list(filter(None, map(_metrics, held_out.values())))
    over_folds = {name: mean_of([own.get(name) for own in by_fold]) for name in by_fold[0]} if by_fold else None
    mean = MeanScores(count, over_folds, _metrics(tested)) if len(results) > 1 else None
    return replace(summary, warnings=sorted({*summary.warnings, *saved.warnings}), mean=mean)


def _scored(
    saved: SavedRun, own: SavedModels, trial: Trial, models: list[SavedModel], *, is_new: bool
) -> Iterator[tuple[Fold, FoldResult, Scores]]:
    def subsets(model: SavedModel) -> list[np.ndarray]:
        return [NO_ROWS] if is_new else [saved.splits.folds[model.fold].held_out, saved.splits.test]

    for model, fold, engine in own.on_engines(trial, models, subsets):
        scores = Scores(
            score(fold, engine, Subset.HELD_OUT, subsets(model)[0], model.epoch),
            score(fold, engine, test_subset(trial), test_rows(fold, saved.splits.test), model.epoch),
        )
        either = scores.held_out or scores.test
        if either and (warning := outputs_warning(trial.scoring, either.outputs)):
            saved.warn(warning)
        result = replace(
            scores.added_to(model.result, engine.flat_model.state_dict()),
            weights=model.weights,
            predictions=None,
            lacks_a_class=model.result.lacks_a_class and not is_new,
            reported_epoch=model.epoch,
        )
        yield fold, result, scores


def _can_be_averaged(scored: Evaluation | None) -> bool:
    """Its targets are kept, and its outputs are one array in memory."""
    return scored is not None and scored.targets is not None and type(scored.outputs) is np.ndarray


def _metrics(mean: MeanEvaluation) -> MetricValues | None:
    """Leave out the losses, which are the single models'."""
    scored = mean.evaluation()
    found = scored.metrics if scored else {}
    return {name: value for name, value in found.items() if not f"{name}/".startswith(("loss/", LOGGED))} or None


def _trial(
    saved: SavedRun, own: SavedModels, models: list[SavedModel], data: NewRows | None, overrides: Mapping[str, Any]
) -> Trial:
    config = own.config.model_copy(update={"metrics": []}) if "metrics" in overrides else own.config
    if data is None:
        trial = saved.recorded.trial(own.number, config, _IF_MOVED)
    else:
        source = saved.other_rows(data, own, labelled=True)
        _check_unseen(own, models, source)
        trial = load_trial(own.number, config, source, source, saved.loader)
    return _with_metrics(trial, overrides["metrics"], saved.loader) if "metrics" in overrides else trial


def _check_unseen(saved: SavedModels, models: list[SavedModel], source: Source) -> None:
    seen = functools.reduce(operator.or_, (read_seen(model.weights) or Seen() for model in models))
    if found := overlap(seen, source, source.description.labelled):
        problem, fix = f"The run was trained on {found} of --data", "Leave --data out to score the held-out rows."
        saved.warn(refuse_overlap(saved.config, problem, fix, "DATA"))


def _with_metrics(trial: Trial, given: Any, loader: PartLoader) -> Trial:
    """A metric's file may be named from the working folder, as well as from the config's."""
    settings: dict[str, Any] = trial.config.model_dump() | {"metrics": given if isinstance(given, list) else [given]}
    settings["evaluation"] |= {"monitor": "loss", "rank_by": "loss", "report": "last", "outputs": True}
    settings["train"]["metrics"], settings["early_stopping"], settings["strategy"] = False, None, None
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise InputError("\n".join(f"--set metrics: {message}" for _, message in explain(error))) from None
    check_metrics(config, trial.source.description.targets)
    metrics = []
    for metric in config.metrics or []:
        file, _, name = metric.name.rpartition(":")
        is_here = file.endswith(".py") and Path(file).is_file()
        metrics.append(metric.model_copy(update={"name": f"{Path(file).absolute()}:{name}"}) if is_here else metric)
    keeps_outputs = trial.config.evaluation.outputs or not all(metric.is_per_row for metric in metrics)
    evaluation = trial.config.evaluation.model_copy(update={"outputs": keeps_outputs})
    config = trial.config.model_copy(update={"metrics": metrics, "evaluation": evaluation})
    return load_trial(trial.number, config, trial.source, trial.test_source, loader)


def _at_epoch(saved: SavedModels, model: SavedModel, epoch: Epoch) -> SavedModel:
    folder, best = saved.run.fold(saved.number, model.fold), model.result.best_epoch
    kept = {number: folder.snapshot(number) for number in folder.snapshot_epochs()}
    if best is not None:
        kept[best] = model.folder.best_weights
    kept[model.epoch] = model.folder.weights
    wanted = model.epoch if epoch is None else best if epoch == "best" else epoch
    if wanted is None or wanted not in kept:
        raise InputError(
            f"Fold {model.fold} has no weights for epoch {epoch}; it has {listing(sorted(kept), limit=20)}. "
            "Train with checkpoint.snapshot_every to keep more."
        )
    return replace(model, weights=kept[wanted], epoch=wanted)
