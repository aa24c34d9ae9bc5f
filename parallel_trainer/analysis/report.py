"""`report`: one HTML page that needs nothing else, and shows the user's labels and names as text."""

import json
import shlex
from pathlib import Path
from typing import Any, Literal

import jinja2
import numpy as np

from parallel_trainer.analysis import charts
from parallel_trainer.analysis.search_space import edge_warnings, varied_settings
from parallel_trainer.config.sections import is_object
from parallel_trainer.data.splitting.folds import FoldId
from parallel_trainer.errors import InputError
from parallel_trainer.interface.requests import TrialChoice
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.interface.tables import Table, fold_table, ranking_table, remarks
from parallel_trainer.objectives.scored_rows import ScoredRows, read
from parallel_trainer.storage.atomic import write_text
from parallel_trainer.storage.best import chosen_trial
from parallel_trainer.storage.code_copies import code_files
from parallel_trainer.storage.fold_result import folder_of
from parallel_trainer.storage.folder import RunFolder
from parallel_trainer.storage.out_of_fold import gather
from parallel_trainer.storage.preprocessing import read_preprocessing
from parallel_trainer.storage.run_length import common_epochs
from parallel_trainer.storage.step_log import StepLog
from parallel_trainer.storage.summary import summarise_folder

_MOST_CLASSES = 40
_GROUPS: tuple[Literal["train", "validation"], ...] = ("train", "validation")


def write_report(path: Path, output: Path | None, trial: TrialChoice) -> Path:
    run = RunFolder.open(path)
    output = output or run.path / "report.html"
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output} must be a file whose name ends in .html.")
    result = summarise_folder(run)
    trial = None if trial is None else chosen_trial(run, trial)
    started = {summary.trial: summary for summary in result.trials}
    trial = trial or (result.ranking[0].trials[0] if result.ranking else next(iter(started), 1))
    if trial not in started:
        raise InputError(f"{path} has not trained trial {trial} yet. Run train or sweep first.")
    folds = [fold for fold in result.folds if fold.trial == trial]
    epochs = common_epochs(run, run.trial_numbers)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("report.html").render(
        record=run.record,
        code=list(code_files(run)),
        result=result,
        trial=started[trial],
        folds=folds,
        scores=fold_table(result, started[trial]),
        ranking=ranking_table(result) if len(result.trials) > 1 else None,
        remarks=[*remarks(result), *edge_warnings(run, result)],
        by_setting={s.key: charts.score_by_setting(s, result.ranking) for s in varied_settings(run, result.ranking)},
        curves=_curves(run, folds),
        by_step=_step_curves(run, folds),
        config=run.config_text(trial, epochs),
        command=_command(run, epochs),
        **_errors(run, trial, folds),
    )
    write_text(output, page)
    return output


def _curves(run: RunFolder, folds: list[FoldResult]) -> dict[str, str]:
    histories = {
        fold.label: (folder_of(fold) if fold.weights else run.fold(fold.trial, FoldId.parse(fold.label))).history()
        for fold in folds
    }
    scored_on = "inner split" if run.config(folds[0].trial).split.inner else "held out"
    figures = dict.fromkeys(
        (group, name)
        for group in _GROUPS
        for lines in histories.values()
        for line in lines
        for name in line[group] or {}
        if name not in line.get("absent", ())
    )
    return {
        f"{name}, {'training' if group == 'train' else scored_on}": charts.learning_curves(histories, group, name)
        for group, name in figures
    }


def _step_curves(run: RunFolder, folds: list[FoldResult]) -> dict[str, str]:
    logs = {}
    for fold in folds:
        lines = StepLog(run.fold(fold.trial, FoldId.parse(fold.label)).steps_file).lines()
        logs[fold.label] = [line for line in lines if not fold.weights or line["epoch"] <= fold.epochs]
    names = dict.fromkeys(name for lines in logs.values() for line in lines for name in line)
    return {name: charts.step_curves(logs, name) for name in names if name not in ("step", "epoch")}


def _errors(run: RunFolder, trial: int, folds: list[FoldResult]) -> dict[str, Any]:
    """Show where the held-out predictions go wrong, in the form that suits the task."""
    shown: dict[str, Any] = {"confusion": None, "label_counts": None, "residuals": None}
    finished = [fold for fold in folds if fold.predictions]
    arrays = gather(finished) if finished else None
    config = run.config(trial)
    if arrays is None or config.model.returns == "raw" or not config.data.target_names:
        return shown
    targets = read_preprocessing(folder_of(finished[0]).preprocessing).targets
    meaning = config.model.model_dump(include={"returns", "class_axis"})
    try:
        scored = read(arrays.get("outputs"), arrays.get("targets"), targets.task, targets.ignore_index, **meaning)
    except InputError:  # outputs of the user's own meaning
        return shown
    if targets.task == "regression":
        return shown | {"residuals": charts.residuals(scored.estimates, scored.truth)}
    if targets.task == "multilabel":
        return shown | {"label_counts": _label_counts(scored)}
    return shown | {"confusion": _confusion(scored, targets.classes or ())}


def _confusion(scored: ScoredRows, classes: tuple[Any, ...]) -> dict[str, Any]:
    """Count (true, predicted) pairs. Of very many classes, keep those that are mistaken most."""
    width, truth, decided = scored.estimates.shape[1], scored.truth, scored.decisions
    mistakes = np.bincount(np.concatenate([truth[truth != decided], decided[truth != decided]]), minlength=width)
    kept = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES]).tolist()
    rows = []
    for index in kept:
        counts = np.bincount(decided[truth == index], minlength=width)
        rows.append([(int(counts[column]), counts[column] / max(1, counts.sum())) for column in kept])
    return {
        "labels": [classes[index] if index < len(classes) else f"output {index}" for index in kept],
        "rows": rows,
        "of": width,
    }


def _label_counts(scored: ScoredRows) -> Table:
    truth, decided = scored.truth > 0.5, scored.decisions == 1
    counts = np.stack(
        [(a & b & scored.known).sum(axis=0) for a in (truth, ~truth) for b in (decided, ~decided)], axis=1
    )
    header = ["label", "true positives", "false negatives", "false positives", "true negatives"]
    return Table("", header, [[str(label), *map(str, row)] for label, row in enumerate(counts[:_MOST_CLASSES])])


def _command(run: RunFolder, epochs: int | None) -> str | None:
    """Return the command that trains the run again; None if it came from Python objects."""
    config = run.config(1)
    names = [str(config.data.path), config.split.path, *(part.name for _, part in config.parts())]
    if any(map(is_object, filter(None, names))):
        return None
    words = ["parallel-trainer", "sweep", "config.yaml", "--fresh"]
    shorter = {"train.epochs": epochs} if epochs not in (None, config.train.epochs) else {}
    for key, value in (run.record["overrides"] | shorter).items():
        words += ["--set", f"{key}={json.dumps(value, ensure_ascii=False)}"]
    return shlex.join(words)
