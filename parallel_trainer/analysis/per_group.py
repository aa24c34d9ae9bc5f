"""One prediction for each group, such as a subject or a video: the mean of its rows' probabilities or values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from parallel_trainer.analysis.intervals import estimates
from parallel_trainer.analysis.subject import Subject
from parallel_trainer.interface.assessment import Estimates
from parallel_trainer.storage.results.bootstrap import scorer_of
from parallel_trainer.storage.results.held_out import Predicted
from parallel_trainer.support.errors import InputError


def metrics_per_group(subject: Subject, passes: Sequence[Predicted]) -> Estimates:
    """Each group counts once, whatever its size."""
    pooled = [_pooled(subject, own) for own in passes]
    return estimates(subject.resampler, pooled, lambda own: scorer_of(own, subject.scoring_of_others))


def group_predictions(subject: Subject) -> list[dict[str, Any]]:
    """Of the first repeat."""
    pooled = _pooled(subject, subject.shipped[0])
    scored, found = pooled.scored, []
    assert scored is not None and pooled.groups is not None
    names = subject.column_names(scored)
    for group, fold, truth, values in zip(
        pooled.groups.tolist(), pooled.folds.tolist(), scored.truth, scored.estimates, strict=True
    ):
        row = {"group": group, "fold": fold}
        if scored.task == "classification":
            row |= {"true": names[truth], "predicted": names[values.argmax()], "probability": values.max().item()}
        else:
            for name, true, value in zip(names, truth.tolist(), values.tolist(), strict=True):
                own = f" {name}" if len(names) > 1 else ""
                row |= {f"true{own}": true if true == true else None, f"predicted{own}": value}
        found.append(row)
    return found


def _pooled(subject: Subject, predicted: Predicted) -> Predicted:
    scored, cases = predicted.scored, predicted.case_rows
    if not (subject.config.data.groups or subject.config.sequences):
        raise InputError("--per-group needs groups. Set data.groups, and sweep again.")
    if scored is None or cases is None or len(cases) > len(predicted.rows):
        raise InputError("--per-group needs one class, or a few labels or values, for each row. Leave it out.")
    labels = predicted.groups if predicted.groups is not None else subject.source().description.groups
    assert labels is not None
    labels = labels[cases] if predicted.groups is not None else labels[predicted.rows[cases]]
    groups, first, which = np.unique(labels, return_index=True, return_inverse=True)
    weights = scored.own_weights + (np.bincount(which, scored.own_weights) == 0)[which]

    def mean(values: np.ndarray) -> np.ndarray:
        totals, is_known = np.zeros((2, len(groups), values.shape[1])), ~np.isnan(values)
        np.add.at(totals[0], which, np.nan_to_num(values) * weights[:, None])
        np.add.at(totals[1], which, is_known * weights[:, None])
        return np.divide(totals[0], totals[1], np.full_like(totals[0], np.nan), where=totals[1] > 0)

    truth = mean(scored.truth) if scored.task == "regression" else scored.truth[first]
    differs = ((truth[which] != scored.truth) & (scored.truth == scored.truth)).reshape(len(which), -1).any(axis=1)
    if scored.task != "regression" and differs.any():
        raise InputError(
            f'The rows of group "{labels[differs.argmax()]}" differ in their class, so one prediction cannot stand for '
            f"them. For each group's own scores, use --by {subject.config.data.groups or 'COLUMN'}."
        )
    one_each = Predicted(predicted.rows[cases][first], predicted.folds[cases][first], None, truth, np.ones(len(groups)))
    returns = None if scored.task == "regression" else "probabilities"
    return replace(one_each, groups=groups).with_outputs(mean(scored.estimates), subject.scoring, returns)
