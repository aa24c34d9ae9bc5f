"""Each row's prediction from the fold that held it out, in row order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_trainer.data.folds import FoldId
from parallel_trainer.experiment.labelling import as_columns, labelled, target_labels
from parallel_trainer.experiment.stored import stored_result
from parallel_trainer.objectives.readings import estimates
from parallel_trainer.runs.array_files import read_arrays, write_arrays
from parallel_trainer.runs.csv_file import write_csv
from parallel_trainer.runs.folder import RunFolder
from parallel_trainer.runs.preprocessing import read_preprocessing
from parallel_trainer.training.outputs import join, leaves, map_leaves


def write_out_of_fold(run: RunFolder, trial: int, fold_count: int) -> None:
    """Write out-of-fold.h5, and .csv where a row fits a line, once all of a trial's folds are finished."""
    path, epochs = run.trial_path(trial) / "out-of-fold.h5", run.config(trial).train.epochs
    folds = [FoldId(number) for number in range(1, fold_count + 1)]
    if path.exists() or any(stored_result(run, trial, fold, epochs).status != "finished" for fold in folds):
        return
    arrays = gather(run, trial, folds)
    if arrays is None:
        return
    if isinstance(arrays["outputs"], np.ndarray):
        targets = read_preprocessing(run.fold(trial, folds[0]).preprocessing).targets
        arrays |= labelled(estimates(arrays["outputs"], targets.task), targets)
        truth = target_labels(arrays["targets"], targets) if isinstance(arrays["targets"], np.ndarray) else None
        if columns := as_columns(arrays | {"targets": truth}, run.config(trial).data):
            write_csv(path.with_suffix(".csv"), columns)
    write_arrays(path, arrays)


def gather(run: RunFolder, trial: int, folds: Sequence[FoldId]) -> dict[str, Any] | None:
    """Join the folds' predictions, by row and then by fold; None if they do not have one entry per row."""
    pieces = []
    for fold in folds:
        stored = read_arrays(run.fold(trial, fold).predictions)
        piece = {name: stored.get(name) for name in ("rows", "outputs", "targets", "ids", "weights")}
        if any(len(array) != len(stored["rows"]) for _, array in leaves(piece, "")):
            return None
        pieces.append(piece | {"folds": np.full(len(stored["rows"]), fold.number)})
    joined = join(pieces)
    if any(len(array) != len(joined["rows"]) for _, array in leaves(joined, "")):
        return None
    order = np.argsort(joined["rows"], kind="stable")
    return map_leaves(lambda array: array[order], joined)
