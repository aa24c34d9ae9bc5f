"""submission.csv: the predictions for a test set without targets, as the mean over the winner's folds and seeds."""

import numpy as np

from parallel_trainer.runtime.columns import as_columns
from parallel_trainer.runtime.mean import MeanPrediction
from parallel_trainer.storage.files.arrays import read_arrays, write_arrays
from parallel_trainer.storage.files.atomic import write_csv
from parallel_trainer.storage.fold.preprocessing import read_preprocessing
from parallel_trainer.storage.results.folds import folder_of
from parallel_trainer.storage.results.summary import pooled_with, summarise_folder
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.text import counted, listing


def write_submission(run: RunFolder, fold_count: int) -> str:
    """Return a line that says what was written, or why nothing was."""
    summary = summarise_folder(run)
    leader = summary.ranking[0].trials[0] if summary.ranking else next((own.trial for own in summary.trials), 1)
    trials = pooled_with(run, leader)
    folds = [fold for fold in summary.folds if fold.trial in trials and fold.predictions]
    if len(folds) < fold_count * len(trials):
        return "The test set has no targets. Once all folds are finished, their mean prediction is in submission.csv."
    config, targets = run.config(leader), read_preprocessing(folder_of(folds[0]).preprocessing).targets
    mean = MeanPrediction(targets.task)
    for fold in folds:
        stored = read_arrays(folder_of(fold).test_predictions)
        if "outputs" not in stored:
            return "The test set has no targets, and the run keeps no outputs, so there is no submission.csv."
        mean.add(stored["outputs"], config.model.returns, config.model.class_axis)
    arrays = {"rows": np.asarray(stored["rows"]), "ids": stored.get("ids")}
    arrays |= mean.labelled(targets.classes, targets.shape)
    columns, path = as_columns(arrays, config.data.target_names, config.data.id), run.path / "submission.csv"
    if columns:
        write_csv(path, columns)
    else:
        write_arrays(path := path.with_suffix(".h5"), arrays)
    whose = f" of {'trials' if len(trials) > 1 else 'trial'} {listing(trials)}" if len(run.trial_numbers) > 1 else ""
    return f"{path} has the test set's predictions: the mean of {counted(folds, 'fold')}{whose}."
