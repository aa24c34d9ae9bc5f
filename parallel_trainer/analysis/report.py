"""`report`: one HTML page that needs nothing else, and shows the user's labels and names as text."""

import json
import shlex
from pathlib import Path
from typing import Any, Literal

import jinja2
import numpy as np

from parallel_trainer.analysis import charts
from parallel_trainer.analysis.assessment.assess import assessment_of
from parallel_trainer.analysis.assessment.figures import figures
from parallel_trainer.analysis.assessment.subject import Subject
from parallel_trainer.analysis.search_space import edge_warnings, varied_settings
from parallel_trainer.config.sections import is_object
from parallel_trainer.data.folds import FoldId
from parallel_trainer.interface.assessment import Assessment
from parallel_trainer.interface.assessment_tables import calibration_sentence, data_tables, headline
from parallel_trainer.interface.events import Emit
from parallel_trainer.interface.requests import AssessRequest
from parallel_trainer.interface.results import FoldResult, RunResult
from parallel_trainer.interface.tables import Table, fold_table, ranking_table, remarks
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.objectives.thresholds import Goal
from parallel_trainer.storage.files.atomic import write_text
from parallel_trainer.storage.fold.folder import StepLog
from parallel_trainer.storage.results.folds import common_epochs, folder_of
from parallel_trainer.storage.results.summary import chosen_trial, summarise_folder
from parallel_trainer.storage.run.code import code_files
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError

_MOST_CLASSES = 40
_GROUPS: tuple[Literal["train", "validation"], ...] = ("train", "validation")


def write_report(request: AssessRequest, output: Path | None, emit: Emit) -> Path:
    run, trial = RunFolder.open(request.models.run), request.models.trial
    output = output or run.path / "report.html"
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output} must be a file whose name ends in .html.")
    result = summarise_folder(run)
    trial = None if trial is None else chosen_trial(run, trial)
    started = {summary.trial: summary for summary in result.trials}
    trial = trial or (result.ranking[0].trials[0] if result.ranking else next(iter(started), 1))
    if trial not in started:
        raise InputError(f"{run.path} has not trained trial {trial} yet. Run train or sweep first.")
    folds = [fold for fold in result.folds if fold.trial == trial]
    epochs = common_epochs(run, run.trial_numbers)
    assessed = _assessed(request, emit)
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
        remarks=[*_remarks(result, assessed["found"]), *edge_warnings(run, result)],
        by_setting={s.key: charts.score_by_setting(s, result.ranking) for s in varied_settings(run, result.ranking)},
        curves=_curves(run, folds),
        by_step=_step_curves(run, folds),
        config=run.config_text(trial, epochs),
        command=_command(run, epochs),
        **assessed,
    )
    write_text(output, page)
    return output


def _curves(run: RunFolder, folds: list[FoldResult]) -> dict[str, str]:
    histories = {
        fold.label: (folder_of(fold) if fold.weights else run.fold(fold.trial, FoldId.parse(fold.label))).history()
        for fold in folds
    }
    scored_on = "inner split" if run.config(folds[0].trial).split.inner else "held out"
    names = dict.fromkeys(
        (group, name)
        for group in _GROUPS
        for lines in histories.values()
        for line in lines
        for name in line[group] or {}
        if name not in line.get("absent", ())
    )
    return {
        f"{name}, {'training' if group == 'train' else scored_on}": charts.learning_curves(histories, group, name)
        for group, name in names
    }


def _step_curves(run: RunFolder, folds: list[FoldResult]) -> dict[str, str]:
    logs = {}
    for fold in folds:
        lines = StepLog(run.fold(fold.trial, FoldId.parse(fold.label)).steps_file).lines()
        logs[fold.label] = [line for line in lines if not fold.weights or line["epoch"] <= fold.epochs]
    names = dict.fromkeys(name for lines in logs.values() for line in lines for name in line)
    return {name: charts.step_curves(logs, name) for name in names if name not in ("step", "epoch")}


def _assessed(request: AssessRequest, emit: Emit) -> dict[str, Any]:
    """A run that cannot be assessed still gets its report, unless a part of the assessment was asked for."""
    shown: dict[str, Any] = dict.fromkeys(("found", "unassessed", "confusion", "label_counts"))
    goal = None if request.threshold is None else Goal.parse(request.threshold)
    try:
        subject = Subject(request.models, request.metric, emit)
        found = assessment_of(subject, request, goal)
    except InputError as error:
        if request != AssessRequest(request.models):
            raise
        return shown | {"unassessed": str(error)}
    first = subject.passes[0].scored
    if first and first.task == "classification":
        shown["confusion"] = _confusion(first, subject.scoring.targets.classes or ())
    elif first and first.task == "multilabel":
        shown["label_counts"] = _label_counts(first)
    return shown | {
        "found": found,
        "headline": headline(found),
        "calibration": calibration_sentence(found),
        "tables": {
            name: own._replace(rows=own.rows[:_MOST_CLASSES]).as_text() for name, own in data_tables(found).items()
        },
        "images": {name: (title, charts.embedded(axes)) for name, title, axes in figures(found)},
    }


def _remarks(result: RunResult, found: Assessment | None) -> list[str]:
    """An assessment says in its own words how far the scores can be trusted."""
    if found is None:
        return list(remarks(result))
    failures = [remark for remark in remarks(result) if remark.startswith("Failed")]
    return [*(f"Warning: {warning}" for warning in found.warnings), *failures]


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
