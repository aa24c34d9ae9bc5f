"""Puts an assessment together."""

from dataclasses import replace
from pathlib import Path

from parallel_trainer.analysis.assessment import classes, errors
from parallel_trainer.analysis.assessment.baselines import baselines_of
from parallel_trainer.analysis.assessment.caveats import doubts_about, notes_on
from parallel_trainer.analysis.assessment.files import check_folder, write_files
from parallel_trainer.analysis.assessment.honest_score import honest_score
from parallel_trainer.analysis.assessment.importance import importance
from parallel_trainer.analysis.assessment.subject import Subject
from parallel_trainer.interface.assessment import Assessment
from parallel_trainer.interface.events import Emit
from parallel_trainer.interface.requests import AssessRequest
from parallel_trainer.objectives.thresholds import Goal
from parallel_trainer.support.errors import InputError


def assess_run(request: AssessRequest, output: Path | None, emit: Emit) -> Assessment:
    """The run's folder is only read."""
    if output is not None:
        check_folder(output)
    goal = None if request.threshold is None else Goal.parse(request.threshold)
    subject = Subject(request.models, request.metric, emit)
    found = assessment_of(subject, request, goal)
    if output is not None:
        write_files(output, found, subject.splits)
    return found


def assessment_of(subject: Subject, request: AssessRequest, goal: Goal | None) -> Assessment:
    """What was asked for by name comes first, since it may be refused."""
    threshold = classes.threshold(subject, goal) if goal else None
    subgroups = {column: errors.subgroups(subject, column) for column in request.by}
    baselines, resampler = baselines_of(subject, request.baselines), subject.resampler
    figures = resampler.estimates(subject.passes, subject.scorer)
    metrics = {subject.metric: figures[subject.metric]} | figures
    found = Assessment(
        subject.run.path,
        subject.trials,
        len(subject.rows),
        "rows" if subject.groups is None else "groups",
        resampler.count,
        honest_score(subject, metrics[subject.metric]),
        metrics,
        baselines,
        threshold=threshold,
        subgroups=subgroups,
        mistakes=errors.mistakes(subject),
        chosen=subject.chosen,
    )
    found = _with_importance(_for_the_task(found, subject), subject, request.importance)
    notes, warnings = [*notes_on(subject, found), *subject.notes], [*subject.warnings, *doubts_about(subject, found)]
    return replace(found, notes=list(dict.fromkeys(notes)), warnings=list(dict.fromkeys(warnings)))


def _for_the_task(found: Assessment, subject: Subject) -> Assessment:
    if (scored := subject.whole.scored) is None:
        return found
    if scored.task == "regression":
        return replace(found, curves=errors.regression_points(subject, scored))
    return replace(
        found,
        positive=(subject.scoring.targets.classes or (0, 1))[scored.positive] if scored.is_binary else None,
        classes=classes.by_class(subject, scored),
        calibration=classes.calibration(scored, subject.whole.case_weights),
        curves=classes.curves(subject, scored),
    )


def _with_importance(found: Assessment, subject: Subject, wanted: bool | None) -> Assessment:
    if wanted is False:
        return found
    try:
        by_column = importance(subject, subject.metric, only_if_quick=wanted is None)
    except InputError as error:
        if wanted:
            raise InputError(f"--importance does not apply. {error}") from None
        subject.notes.append(f"There is no permutation importance. {' '.join(str(error).split())}")
        return found
    return replace(found, importance=by_column, importance_metric=subject.metric)
