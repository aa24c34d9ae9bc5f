"""`report`: one HTML page that needs nothing else, and shows the user's labels and names as text."""

import json
import math
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from parallel_trainer.analysis import charts
from parallel_trainer.analysis.assess import assessment_of
from parallel_trainer.analysis.charts import Setting
from parallel_trainer.analysis.mistakes import thumbnails
from parallel_trainer.analysis.subject import Subject
from parallel_trainer.analysis.table_run import as_a_run
from parallel_trainer.config.built_in import LOGGED
from parallel_trainer.config.keys import format_value
from parallel_trainer.config.sections import is_object
from parallel_trainer.config.trials import Distribution, Sweep
from parallel_trainer.data.folds import FoldId
from parallel_trainer.interface.assessment import (
    Assessment,
    calibration_sentence,
    data_tables,
    headline,
    permutation_sentence,
)
from parallel_trainer.interface.events import Emit
from parallel_trainer.interface.requests import AssessRequest
from parallel_trainer.interface.results import Candidate, FoldResult, RunResult
from parallel_trainer.interface.tables import Table, fold_table, ranking_table, remarks
from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.storage.files.atomic import write_text
from parallel_trainer.storage.fold.folder import StepLog
from parallel_trainer.storage.results.description import description
from parallel_trainer.storage.results.folds import common_epochs, folder_of
from parallel_trainer.storage.results.search_score import with_search_score
from parallel_trainer.storage.results.summary import chosen_trial, summarise_folder
from parallel_trainer.storage.run.code import code_files
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.storage.run.placement import check_output
from parallel_trainer.storage.run.provenance import is_portable
from parallel_trainer.support.errors import InputError

_OUR_HEAD = re.compile(rb"img-src data:; style-src 'unsafe-inline'\">\s<title>.*, run \d+</title>")
_MOST_CLASSES = 40
_EDGE = 0.1  # of a range
_LOG_RATIO = 30  # listed values that span more are drawn on a log scale
_GROUPS: tuple[charts.Group, ...] = ("train", "validation")


def write_report(request: AssessRequest, output: Path | None, emit: Emit) -> Path:
    given = request.models.run
    output = output or (given.with_suffix(".html") if given.is_file() else RunFolder.open(given).path / "report.html")
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{output} must be a file whose name ends in .html.")
    check_output(output, _is_a_report)
    with as_a_run(request, emit) as own:
        page = _page(own, emit, is_of_a_table=own is not request)
    write_text(output, page)
    return output


def _page(request: AssessRequest, emit: Emit, *, is_of_a_table: bool) -> str:
    run, trial = RunFolder.open(request.models.run), request.models.trial
    result = with_search_score(run, summarise_folder(run))
    trial = None if trial in (None, "ensemble") else chosen_trial(run, trial)
    started = {summary.trial: summary for summary in result.trials}
    trial = trial or (result.ranking[0].trials[0] if result.ranking else next(iter(started), 1))
    if trial not in started:
        raise InputError(f"{run.path} has not trained trial {trial} yet. Run train or sweep first.")
    folds = [fold for fold in result.folds if fold.trial == trial]
    epochs = common_epochs(run, run.trial_numbers)
    assessed = _assessed(request, emit)
    about = assessed["found"].description if assessed["found"] else description(run, [trial])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("report.html").render(
        record=run.record,
        about=None if is_of_a_table else about,
        code=list(code_files(run)),
        result=result,
        trial=started[trial],
        folds=folds,
        scores=fold_table(result, started[trial]),
        ranking=ranking_table(result) if len(result.trials) > 1 else None,
        remarks=[*_remarks(result, assessed["found"]), *_edge_warnings(run, result)],
        by_setting={s.key: charts.score_by_setting(s, result.ranking) for s in _varied_settings(run, result.ranking)},
        curves=_curves(run, folds),
        by_step=_step_curves(run, folds),
        config=run.config_text(trial, epochs),
        command=(command := _command(run, epochs)),
        replay=command and is_portable(run.record["platform"]) and _replay_command(run, result),
        is_of_a_table=is_of_a_table,
        **assessed,
    )


def _is_a_report(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_OUR_HEAD.search(file.read(2**12)))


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
    if run.config(1).fit:
        logged = [name for _, name in names if name.startswith(LOGGED)]
        return {
            name.removeprefix(LOGGED): charts.learning_curves(histories, name, {"validation": ""}) for name in logged
        }
    titles: dict[str, dict[charts.Group, str]] = {}
    for group, name in names:
        titles.setdefault(name, {})[group] = "training" if group == "train" else scored_on
    return {
        f"{name}, {' and '.join(own.values())}": charts.learning_curves(histories, name, own)
        for name, own in titles.items()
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
    try:
        subject = Subject(request.models, request.metric, emit)
        found = assessment_of(subject, request)
    except InputError as error:
        if request.asks_for_more:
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
        "permutation": permutation_sentence(found),
        "thumbnails": thumbnails(subject, [own["row"] for own in found.mistakes]),
        "calibration": calibration_sentence(found),
        "tables": {
            name: own._replace(rows=own.rows[:_MOST_CLASSES]).as_text() for name, own in data_tables(found).items()
        },
        "images": {name: (title, charts.embedded(axes)) for name, title, axes in charts.assessment_charts(found)},
    }


def _remarks(result: RunResult, found: Assessment | None) -> list[str]:
    """An assessment says in its own words how far the scores can be trusted."""
    if found is None:
        return list(remarks(result))
    failures = [remark for remark in remarks(result) if remark.startswith("Failed")]
    return [*(f"Warning: {warning}" for warning in found.warnings), *failures]


def _confusion(scored: ScoredRows, classes: tuple[Any, ...]) -> dict[str, Any]:
    """Count (true, predicted) pairs. Of very many classes, keep those that are mistaken most."""
    width, truth, decided = scored.width, scored.truth, scored.decisions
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
    decided = scored.decisions == 1
    counts = np.transpose([(a & b).sum(axis=0) for a in scored.sides(slice(None)) for b in (decided, ~decided)])
    header = ["label", "true positives", "false negatives", "false positives", "true negatives"]
    return Table("", header, [[str(label), *map(str, row)] for label, row in enumerate(counts[:_MOST_CLASSES])])


def _command(run: RunFolder, epochs: int | None) -> str | None:
    """Return the command that trains the run again; None if it came from Python objects."""
    config = run.config(1)
    names = [
        str(config.data.path),
        config.split.path,
        str(config.split.test),
        *(part.name for _, part in config.parts()),
    ]
    if any(map(is_object, filter(None, names))):
        return None
    words = ["parallel-trainer", "sweep", "config.yaml", "--fresh"]
    shorter = {"train.epochs": epochs} if epochs not in (None, config.train.epochs) else {}
    for key, value in (run.record["overrides"] | shorter).items():
        words += ["--set", f"{key}={json.dumps(value, ensure_ascii=False)}"]
    return shlex.join(words)


def _replay_command(run: RunFolder, result: RunResult) -> str:
    expected = ["--expect", result.fingerprint] if result.fingerprint else []
    return shlex.join(["parallel-trainer", "replay", run.path.resolve().name, *expected])


def _varied_settings(run: RunFolder, ranking: list[Candidate]) -> Iterator[Setting]:
    search = Sweep.model_validate(run.record["sweep"]).search
    if not ranking:
        return
    for key in ranking[0].settings:
        values = [candidate.settings[key] for candidate in ranking]
        if len(set(map(format_value, values))) > 1:
            yield _setting(key, values, search.space.get(key) if search else None)


def _setting(key: str, values: list[Any], space: Distribution | None) -> Setting:
    bounds = space and (space.uniform or space.log_uniform or space.integer)
    if space and bounds:
        return Setting(key, values, (bounds[0], bounds[1]), space.log_uniform is not None, is_listed=False)
    possible = space.choice if space and space.choice else values
    if not all(type(value) in (int, float) for value in possible):
        return Setting(key, values, None, is_log=False, is_listed=True)
    low, high = min(possible), max(possible)
    return Setting(key, values, (low, high), low > 0 and high / low > _LOG_RATIO, is_listed=True)


def _edge_warnings(run: RunFolder, result: RunResult) -> Iterator[str]:
    """Of two values, each is an edge; and nothing lies below a rate or a weight of 0."""
    if not result.ranking or result.ranking[0].rank is None:
        return
    for key, values, bounds, is_log, is_listed in _varied_settings(run, result.ranking):
        if bounds is None or len(set(values)) < 3:
            continue
        low, high, best = map(math.log if is_log else float, (*bounds, values[0]))
        share, margin = (best - low) / (high - low), 0 if is_listed else _EDGE
        is_upper = share >= 1 - margin
        if is_upper or (share <= margin and bounds[0] != 0):
            end = "upper" if is_upper else "lower"
            yield (
                f"The winner's {key}, {format_value(values[0])}, is at the {end} edge of its range, "
                f"{bounds[0]:g} to {bounds[1]:g}. A better value may lie beyond it: widen the range."
            )
