"""The score to report. A search's winner was picked on the same rows that score it, which flatters it."""

from collections.abc import Sequence

import numpy as np

from parallel_trainer.analysis.assessment.resampling import Resampler, estimate, size_of
from parallel_trainer.analysis.assessment.subject import Subject
from parallel_trainer.interface.assessment import Estimate, HonestScore


def honest_score(subject: Subject, plain: Estimate) -> HonestScore:
    metric, ranking = subject.metric, subject.summary.ranking
    if subject.is_nested:
        return HonestScore(metric, "nested", plain.value, plain.low, plain.high, len(ranking))
    if len(subject.rivals) < 2:
        if subject.rivals:
            subject.warnings.append(
                "The score is optimistic: these folds chose the winner, and no other trial was trained to the end to "
                "correct it by. Set split.nested."
            )
        return HonestScore(metric, "cross-validation", plain.value, plain.low, plain.high)
    found = _corrected(subject)
    subject.notes.append(
        "The correction picks the best trial on each resample, and scores it on the rows that this left out "
        "(Tsamardinos et al., 2018). It does not cover the choice of epoch, nor trials that were proposed or pruned by "
        "their scores. split.nested covers these."
    )
    if subject.run.decisions_file.exists():
        subject.warnings.append(
            "This search proposed or pruned trials by their scores, so even the corrected score is somewhat optimistic."
        )
    return HonestScore(
        metric, "bootstrap correction", found.value, found.low, found.high, len(subject.rivals), plain.value
    )


def bootstrap_correction(picking: Sequence[np.ndarray], scoring: Sequence[np.ndarray], units: int) -> Estimate:
    """For each candidate and resample: the figure that picks, where higher wins, and the score on the rows left out."""
    picks = np.nan_to_num(np.array(picking), nan=-np.inf).argmax(axis=0)
    scores = np.array(scoring)[picks, np.arange(len(picks))]
    return estimate(scores[np.isfinite(scores)].mean().item() if np.isfinite(scores).any() else np.nan, scores, units)


def _corrected(subject: Subject) -> Estimate:
    metric, ranking, rivals = subject.metric, subject.ranking_figure, subject.rivals
    sign = 1 if subject.higher_is_better(ranking) else -1
    resampler = Resampler(subject.rows, subject.groups, size_of(subject.whole) * len(rivals))
    picking, scoring, undefined = [], [], np.full(resampler.count, np.nan)
    for candidate in rivals:
        passes = subject.read(subject.folds_of(candidate.trials))
        drawn = resampler.samples(passes, [subject.scorer(own, ranking) for own in passes])
        left_out = resampler.samples(passes, [subject.scorer(own, metric) for own in passes], left_out=True)
        picking.append(sign * drawn.get(ranking, undefined))
        scoring.append(left_out.get(metric, undefined))
    return bootstrap_correction(picking, scoring, resampler.units)
