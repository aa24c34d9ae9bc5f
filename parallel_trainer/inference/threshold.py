"""The threshold that a run's held-out predictions choose: the same in `assess`, `predict` and `export`."""

from collections.abc import Sequence
from typing import Any

from parallel_trainer.inference.saved_models import SavedModels
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.objectives.counts import Goal
from parallel_trainer.storage.results.folds import stored_results
from parallel_trainer.storage.results.held_out import Predicted, joined, read_predicted, scoring_of
from parallel_trainer.storage.results.summary import pooled_with
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.fold.trial import Scoring


def check_two_classes(scoring: Scoring) -> None:
    targets = scoring.targets
    if len(targets.classes or ()) != 2 or targets.shape or scoring.config.model.returns == "raw":
        raise InputError("--threshold is for a classifier of two classes, with one for each row. Leave it out.")
    if not scoring.knows_positive:
        first, second = targets.classes or ()
        raise InputError(
            "--threshold is that of one class, and the labels do not say which. Add --set data.positive=LABEL, with "
            f"the event of interest: {first!r} or {second!r}."
        )


def chosen_on(passes: Sequence[Predicted], goal: Goal) -> float:
    scored = joined(passes).scored
    if scored is None:
        raise InputError("--threshold needs outputs that are class scores. Set model.output, or leave it out.")
    return goal.choose(scored.estimates[:, scored.positive], scored.truth == scored.positive, scored.own_weights)


def threshold_of(saved: SavedModels, given: str | float | None, emit: Emit) -> dict[str, Any] | None:
    """Return it as `MeanPrediction.labelled` takes it."""
    if given is None:
        return None
    goal, scoring = Goal.parse(given), scoring_of(saved.config, saved.models[0].result)
    check_two_classes(scoring)
    value, origin = goal.level, ""
    if goal.metric is not None:
        results = stored_results(saved.run, pooled_with(saved.run, saved.number))
        folds = [fold for fold in results if fold.predictions and not fold.nested_fold]
        if not folds:
            raise InputError("A threshold is chosen on held-out rows, and no fold has any yet. Run sweep first.")
        passes = read_predicted(folds, {fold.trial: scoring for fold in folds})
        value, origin = chosen_on(passes, goal), f", which gives {goal} on the held-out rows"
    label = (scoring.targets.classes or ())[scoring.positive]
    emit(Notice(f"A row is {label!r} from a probability of {value:.4g}{origin}."))
    return {"positive": scoring.positive, "value": value}
