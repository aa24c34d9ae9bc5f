"""Finds out whether a warm start has been trained on the rows that a fold will be scored on."""

import numpy as np

from parallel_trainer.data.folds import NO_ROWS, FoldId, Splits
from parallel_trainer.storage.run.data_digests import input_hashes
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import Trial

_CHANCE_MATCHES = 1  # that short hashes may give between unrelated data


def leak_warning(fold: Fold, splits: Splits, run: RunFolder, file_of: tuple[int, FoldId] | None) -> str | None:
    """The warm start came from `run`; `file_of` is the trial and the fold, if it is one of that run's files."""
    config = fold.config.warm_start
    assert config is not None
    trial, source = file_of or (config.trial or 1, FoldId.parse(str(config.fold or fold.id)))
    seen, is_certain = _as_our_rows(run, trial, source, fold.trial)
    if (groups := fold.trial.source.description.groups) is not None:
        seen = np.flatnonzero(np.isin(groups, groups[seen]))
    sides = {f"fold {fold.id}'s held-out rows": fold.rows.held_out, "the test rows": splits.test}
    found = [f"{count} of {name}" for name, rows in sides.items() if (count := len(np.intersect1d(seen, rows)))]
    if not found:
        return None
    return (
        ("The warm start" if is_certain else "If its rows are these, in this order, the warm start")
        + f" was trained on {' and '.join(found)}{', or on their groups' * (groups is not None)}, so the score will be "
        "too good. Give both runs the same folds, as split.kind: kfold or given does, and start each fold from its "
        "own: name the run folder, and leave warm_start.fold unset."
    )


def _as_our_rows(run: RunFolder, number: int, fold: FoldId, trial: Trial) -> tuple[np.ndarray, bool]:
    """Return the rows of this trial that a fold of the other run trained on, and whether that is certain."""
    splits, digest = run.splits(), run.record["trials"][number - 1]["data"]
    trained, data = splits.folds[fold].train, trial.source.description
    if digest == data.digest:
        return trained, True
    # The targets may differ, and the rows may be fewer, more, or in another order. Their inputs tell them.
    ours, theirs = input_hashes(trial), input_hashes((run.path, digest))
    if ours is not None and theirs is not None:
        if np.array_equal(ours, theirs):
            return trained, True
        values, counts = np.unique(theirs, return_counts=True)
        same = np.flatnonzero(np.isin(ours, np.intersect1d(values[counts == 1], theirs[trained])))
        if len(same) > _CHANCE_MATCHES:
            return same, True
    everything = [splits.test, *(side for rows in splits.folds.values() for side in (rows.train, rows.inner))]
    return trained if 1 + max(rows.max(initial=0) for rows in everything) == data.rows else NO_ROWS, False
