"""A run's tables with a line for each row: its prediction from the fold that held it out, and which fold that is.

They are in row order and in the user's own labels. They follow from the folds' files, so one that is missing, damaged
or out of date is written again. Outputs that are too large for memory are handled in blocks, with the same result.
"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from parallel_trainer.config.schema import Config, Model
from parallel_trainer.data.folds import FoldId, Splits
from parallel_trainer.data.targets import Targets
from parallel_trainer.interface.results import FoldResult
from parallel_trainer.runtime.arrays import row_blocks
from parallel_trainer.runtime.columns import as_columns
from parallel_trainer.runtime.estimates import classes_first, estimates, labelled, read_as
from parallel_trainer.runtime.mean import MeanPrediction
from parallel_trainer.runtime.predicting import join
from parallel_trainer.storage.files.arrays import read_arrays, write_arrays
from parallel_trainer.storage.files.atomic import storing, write_csv
from parallel_trainer.storage.fold.preprocessing import read_preprocessing
from parallel_trainer.storage.results.ensemble import held_out_folds
from parallel_trainer.storage.results.folds import folder_of
from parallel_trainer.storage.results.summary import summarise_folder
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.nested import leaves, map_leaves
from parallel_trainer.training.types.spool import Spool, release

_MOST_BYTES = 64 * 2**20
_COPIED = ("rows", "outputs", "targets", "ids", "groups", "weights")
_NEVER_HELD_OUT = -1  # as in scikit-learn's PredefinedSplit


def write_out_of_fold(run: RunFolder, trial: int, fold_count: int) -> None:
    """Write out-of-fold.h5, and .csv where a row fits a line, once all of a trial's folds are finished."""
    path = run.trial_path(trial) / "out-of-fold.h5"
    folds = held_out_folds(run, [trial])
    if len(folds) < fold_count:
        return
    epochs = max(fold.epochs for fold in folds)
    if not _is_current(path, "epochs", epochs):
        _write(path, _gathered(folds, path.parent), folds[0], run.config(trial), {"epochs": epochs})


def write_mean_out_of_fold(run: RunFolder, fold_count: int) -> None:
    """Write the same files in the run's own folder, for the mean of the leading trial's seeds, if it has several."""
    if not any("seed" in run.settings(trial) for trial in run.trial_numbers):
        return
    path, ranking = run.path / "out-of-fold.h5", summarise_folder(run).ranking
    each = [held_out_folds(run, [trial]) for trial in ranking[0].trials] if ranking and ranking[0].rank else []
    chosen = _digest([fold for own in each for fold in own])
    if _is_current(path, "chosen", chosen):
        return
    _remove(path)
    if len(each) < 2 or any(len(own) < fold_count for own in each):
        return
    config, arrays = run.config(each[0][0].trial), None
    mean = MeanPrediction(read_preprocessing(folder_of(each[0][0]).preprocessing).targets.task)
    for folds in each:
        if (arrays := gather(folds)) is None or arrays.get("outputs") is None:
            return
        mean.add(arrays["outputs"], config.model.returns, config.model.class_axis)
    _write(path, arrays and arrays | {"outputs": mean.outputs}, each[0][0], config, {"chosen": chosen})


def write_nested_out_of_fold(run: RunFolder, fold_count: int) -> None:
    """Write the same files from the trials that the nested folds chose. A row comes once for each seed."""
    path, summary = run.nested_predictions, summarise_folder(run)
    choices = summary.nested.folds if summary.nested else []
    finished = {
        (r.trial, r.fold): r for r in summary.folds + summary.nested_folds if r.predictions and not r.nested_fold
    }
    places = [(trial, choice["fold"]) for choice in choices for trial in choice["trials"]]
    folds = [finished[place] for place in places if place in finished]
    configs = [run.config(trial) for trial in sorted({fold.trial for fold in folds})]
    meanings = {repr((c.model.returns, c.model.class_axis, c.data.task, c.data.classes)) for c in configs}
    if not _is_current(path, "chosen", chosen := _digest(folds)):
        _remove(path)
        if len(folds) == len(places) and len({fold.fold for fold in folds}) == fold_count and len(meanings) == 1:
            with storing(path):
                path.parent.mkdir(exist_ok=True)
            _write(path, _gathered(folds, path.parent), folds[0], configs[0], {"chosen": chosen}, with_trials=True)


def _digest(folds: Sequence[FoldResult]) -> str:
    return xxhash.xxh3_128_hexdigest(repr([(fold.trial, fold.fingerprint) for fold in folds]).encode())


def _remove(path: Path) -> None:
    with storing(path):
        path.unlink(missing_ok=True)
        path.with_suffix(".csv").unlink(missing_ok=True)


def _gathered(folds: Sequence[FoldResult], scratch: Path) -> dict[str, Any] | None:
    return gather(folds) or _gather_row_by_row(folds, scratch)


def _write(
    path: Path,
    arrays: dict[str, Any] | None,
    first: FoldResult,
    config: Config,
    attributes: dict[str, Any],
    *,
    with_trials: bool = False,
) -> None:
    if arrays is None:
        return
    if not with_trials:
        del arrays["trials"]
    columns = None
    if isinstance(arrays.get("outputs"), np.ndarray):
        targets = read_preprocessing(folder_of(first).preprocessing).targets
        arrays |= _labelled(arrays["outputs"], targets, config.model, path.parent)
        truth = target_labels(arrays["targets"], targets) if isinstance(arrays["targets"], np.ndarray) else None
        columns = as_columns(arrays | {"targets": truth}, config.data.target_names, config.data.id)
        if columns:
            write_csv(path.with_suffix(".csv"), columns)
    size = {"csv_bytes": path.with_suffix(".csv").stat().st_size} if columns else {}
    write_arrays(path, arrays, {"has_csv": bool(columns), **attributes, **size})


def _labelled(outputs: np.ndarray, targets: Targets, model: Model, scratch: Path) -> dict[str, Any]:
    """Work in blocks. Maps that are too large for memory get no probabilities, which would triple the file."""
    spool, texts, piece = Spool(scratch), [], {}
    task = read_as(targets.task, model.returns)
    for rows in row_blocks(outputs):
        values = estimates(classes_first(outputs[rows], model.class_axis), task, model.returns)
        piece = labelled(values, task, targets.classes, targets.shape)
        if piece["predictions"].dtype.kind == "U":
            texts.append(piece.pop("predictions"))
        if outputs.ndim > 2 and outputs.nbytes > _MOST_BYTES:
            piece.pop("probabilities", None)
        spool.add({name: array for name, array in piece.items() if name != "classes"})
        release(outputs)
    return piece | (spool.joined() or {}) | ({"predictions": np.concatenate(texts)} if texts else {})


def _is_current(path: Path, attribute: str, value: object) -> bool:
    """The CSV is written first, and the HDF5 file notes its size."""
    with suppress(OSError), h5py.File(path, locking=False) as file:
        if file.attrs.get("has_csv") and file.attrs.get("csv_bytes") != path.with_suffix(".csv").stat().st_size:
            return False
        return bool(file.attrs.get(attribute) == value)
    return False


def gather(folds: Sequence[FoldResult]) -> dict[str, Any] | None:
    """Join the folds' predictions, by row and then by fold; None if they are too large for memory, or ragged."""
    if sum(folder_of(fold).predictions.stat().st_size for fold in folds) > _MOST_BYTES:
        return None
    pieces = []
    for fold in folds:
        stored = read_arrays(folder_of(fold).predictions)
        piece = {name: stored.get(name) for name in _COPIED}
        if any(len(array) != len(stored["rows"]) for _, array in leaves(piece, "")):
            return None
        count = len(stored["rows"])
        pieces.append(piece | {"folds": np.full(count, fold.fold), "trials": np.full(count, fold.trial)})
    joined = join(pieces)
    if any(len(array) != len(joined["rows"]) for _, array in leaves(joined, "")):
        return None
    order = np.argsort(joined["rows"], kind="stable")
    return map_leaves(lambda array: array[order], joined)


def _gather_row_by_row(folds: Sequence[FoldResult], scratch: Path) -> dict[str, Any] | None:
    """As `gather`, with little memory; None if the outputs do not have one entry per row."""
    with ExitStack() as opened:
        files = [opened.enter_context(h5py.File(folder_of(f).predictions, locking=False)) for f in folds]
        sizes, spool = [len(file["rows"]) for file in files], Spool(scratch)
        order = np.argsort(np.concatenate([file["rows"] for file in files]), kind="stable")
        homes, places = np.repeat(range(len(files)), sizes)[order], np.concatenate(list(map(np.arange, sizes)))[order]
        try:
            for home, place in zip(homes.tolist(), places.tolist(), strict=True):
                spool.add({name: _row(files[home].get(name), place, sizes[home]) for name in ("outputs", "targets")})
        except IndexError:
            return None
        short = {
            name: np.concatenate([_whole(file[name]) for file in files])[order]
            for name in ("rows", "ids", "groups", "weights")
            if name in files[0]
        }
    origins = {"folds": [fold.fold for fold in folds], "trials": [fold.trial for fold in folds]}
    return short | spool.joined() | {name: np.array(values)[homes] for name, values in origins.items()}


def _whole(stored: h5py.Dataset) -> np.ndarray:
    return np.asarray((stored.asstr() if stored.dtype.hasobject else stored)[()])


def _row(stored: h5py.Group | h5py.Dataset | None, place: int, rows: int) -> Any:
    if isinstance(stored, h5py.Group) and stored.keys() != {"values", "offsets", "shapes"}:
        return {name: _row(item, place, rows) for name, item in stored.items()}
    if stored is None:
        return None
    if len(stored if isinstance(stored, h5py.Dataset) else stored["shapes"]) != rows:
        raise IndexError
    if isinstance(stored, h5py.Dataset):
        return stored[place : place + 1]
    return stored["values"][slice(*stored["offsets"][place : place + 2])].reshape(1, *stored["shapes"][place])


def target_labels(values: np.ndarray, targets: Targets) -> np.ndarray:
    """Turn class indices back into labels. An ignored target keeps its value."""
    if targets.classes is None or values.ndim != 1:
        return values
    labels = dict(enumerate(targets.classes))
    return np.array([labels.get(value, value) for value in values.tolist()])


def write_folds(
    path: Path, splits: Splits, groups: np.ndarray | None, ids: np.ndarray | None, id_name: str | None
) -> None:
    """Write folds.csv, for another tool to be scored on the same folds.

    A row has a line for each fold that holds it out, and that fold trains on all other rows that are listed. Where it
    does not, as in a time series, a column `train_K` says on which.
    """
    folds = {number: splits.rows(FoldId(number), with_inner=False) for number in range(1, splits.count + 1)}
    held_out = np.concatenate([own.held_out for own in folds.values()])
    numbers = np.repeat(list(folds), [len(own.held_out) for own in folds.values()])
    is_used = np.zeros(1 + max(side.max(initial=0) for own in folds.values() for side in vars(own).values()), bool)
    for own in folds.values():
        is_used[own.train] = is_used[own.held_out] = True
    others = np.setdiff1d(np.flatnonzero(is_used), held_out)
    rows, numbers = np.r_[held_out, others], np.r_[numbers, np.full(len(others), _NEVER_HELD_OUT)]
    order = np.argsort(rows, kind="stable")
    columns = {"row": rows[order], "fold": numbers[order]}
    if groups is not None:
        columns["group"] = groups[rows[order]]
    if ids is not None:
        columns[f"{id_name}_" if id_name in columns else id_name or "id"] = ids[rows[order]]
    if any(sum(map(len, vars(own).values())) < is_used.sum() for own in folds.values()):
        for number, own in folds.items():
            columns[f"train_{number}"] = np.isin(rows[order], own.train).astype(int)
    write_csv(path, columns)
