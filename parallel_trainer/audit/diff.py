"""`diff`: what differs between two runs, from their folders alone. It runs none of their code."""

import difflib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.audit.findings import Difference, FoldDifference, TensorChange
from parallel_trainer.audit.histories import parting
from parallel_trainer.config.keys import flatten
from parallel_trainer.data.folds import FoldId, pick_fold
from parallel_trainer.interface.events import Emit
from parallel_trainer.interface.requests import FoldLabel, TrialChoice
from parallel_trainer.storage.files.arrays import read_arrays
from parallel_trainer.storage.files.tensors import read_weights
from parallel_trainer.storage.fold.folder import FoldFolder
from parallel_trainer.storage.results.summary import chosen_trial
from parallel_trainer.storage.run.code import CODE_DIGEST, recorded_identity
from parallel_trainer.storage.run.data_digests import changed_places
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.storage.run.record import DIGEST, differences, latest_platform
from parallel_trainer.support.errors import InputError

_DATA = f"{DIGEST}the data's values"
_MOST_LINES = 40  # of one file's changes


def diff_runs(a: Path, b: Path, fold: FoldLabel | None, trial: TrialChoice, emit: Emit) -> Difference:
    runs = RunFolder.open(a), RunFolder.open(b)
    common = min(len(run.trial_numbers) for run in runs)
    trials = list(range(1, common + 1)) if trial is None else sorted({chosen_trial(run, trial) for run in runs})
    if trial is not None and len(trials) > 1:
        raise InputError(f"The runs' best trials are {trials[0]} and {trials[1]}. Give --trial the one to look at.")
    wanted = None if fold is None else pick_fold(fold, max(run.splits().count for run in runs))
    folds = [
        _fold(number, started, *(run.fold(number, started) for run in runs))
        for number in trials
        for started in runs[0].started_folds(number)
        if started in runs[1].started_folds(number) and wanted in (None, started)
    ]
    if wanted is not None and not folds:
        raise InputError(f"Fold {wanted} has not been trained in both runs. Train it, or leave --fold out.")
    platforms = [latest_platform(run.record) for run in runs]
    platform = differences(*platforms) + [
        f"{run.path} changed its platform on the way: {'; '.join(change['changes'])}"
        for run in runs
        for change in run.record["platform_changes"]
    ]
    return Difference(a, b, _config(runs, trials), _data(runs, trials), list(_code(runs)), platform, folds)


def _config(runs: tuple[RunFolder, RunFolder], trials: list[int]) -> list[str]:
    """The identities say which settings differ; the configs have the values of those that are at their default."""
    old, new = ({k: v for k, v in run.record["identity"].items() if not k.startswith(DIGEST)} for run in runs)
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    for run, settings in zip(runs, (old, new), strict=True):
        resolved = flatten(run.config(trials[0]).model_dump())
        settings |= {
            key: resolved[key] for key in [*changed, "train.epochs"] if key in resolved and key not in settings
        }
    return differences(old, new)


def _data(runs: tuple[RunFolder, RunFolder], trials: list[int]) -> list[str]:
    old, new = (_digests(run, code=False) for run in runs)
    found = differences(*({key: value for key, value in side.items() if key != _DATA} for side in (old, new)))
    for digests in dict.fromkeys(tuple(run.record["trials"][trial - 1]["data"] for run in runs) for trial in trials):
        if digests[0] != digests[1]:
            places = changed_places((runs[0].path, runs[1].path), (digests[0], digests[1]))
            found += [f"the data's values changed in the {place}" for place in places] or ["the data's values changed"]
    if not found and not any(key.startswith("split.") for key in _config(runs, trials)):
        ours, theirs = ({k: rows.tobytes() for k, rows in flatten(read_arrays(r.splits_file)).items()} for r in runs)
        if ours != theirs:
            found.append("the folds hold other rows")
    return found


def _code(runs: tuple[RunFolder, RunFolder]) -> Iterator[str]:
    old, new = (_digests(run, code=True) for run in runs)
    for key in sorted(old | new):
        name = key.removeprefix(CODE_DIGEST)
        if not key.startswith(CODE_DIGEST):
            yield from differences({key: old.get(key)}, {key: new.get(key)})
        elif key not in old or key not in new:
            yield f"{name} is only in run {'A' if key in old else 'B'}"
        elif old[key] != new[key]:
            yield from _changed_lines(name, runs)


def _digests(run: RunFolder, *, code: bool) -> dict[str, Any]:
    return {
        key: value
        for key, value in recorded_identity(run).items()
        if key.startswith(DIGEST) and key.startswith((CODE_DIGEST, f"{DIGEST}the object")) == code
    }


def _changed_lines(name: str, runs: tuple[RunFolder, RunFolder]) -> Iterator[str]:
    paths = [next((p for p in (r.code / name, r.code / name[:-3] / "__init__.py") if p.is_file()), None) for r in runs]
    old, new = (path.read_text(errors="replace").splitlines() if path else [] for path in paths)
    hunks = [code for code in difflib.SequenceMatcher(None, old, new).get_opcodes() if code[0] != "equal"]
    if not hunks or not all(paths):
        yield f"{name} changed"
        return
    for _, old_start, old_stop, start, stop in hunks[:_MOST_LINES]:
        lines = [*(f"- {line}" for line in old[old_start:old_stop]), *(f"+ {line}" for line in new[start:stop])]
        yield "\n".join([f"{name}:{start + 1}", *lines[:_MOST_LINES], *["…"] * (len(lines) > _MOST_LINES)])


def _fold(trial: int, fold: FoldId, a: FoldFolder, b: FoldFolder) -> FoldDifference:
    first, second = ((folder.result() or {}).get("fingerprint") for folder in (a, b))
    parted, finished = parting(a, b, to_the_end=False), bool(first and second)
    tensors = list(_tensors(_saved(a), _saved(b))) if finished else []
    same = parted is None and not tensors and (first == second or not finished)
    return FoldDifference(trial, str(fold), same, (first, second), parted[0] if parted else None, tensors)


def _saved(folder: FoldFolder) -> dict[str, Tensor]:
    outputs = read_arrays(folder.predictions).get("outputs") if folder.predictions.exists() else None
    arrays = flatten({"held-out outputs": outputs}) if outputs is not None else {}
    return read_weights(folder.weights) | {name: torch.from_numpy(array) for name, array in arrays.items()}


def _tensors(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> Iterator[TensorChange]:
    for name in sorted({*a, *b}):
        if name not in a or name not in b:
            yield TensorChange(name, None, None, None, None, f"only in run {'A' if name in a else 'B'}")
            continue
        old, new = a[name], b[name]
        if old.shape != new.shape:
            yield TensorChange(name, None, None, None, None, f"shape {tuple(old.shape)} → {tuple(new.shape)}")
        elif differing := _differing(old, new):
            wide = torch.complex128 if old.is_complex() or new.is_complex() else torch.float64
            gap = (new.to(wide) - old.to(wide)).abs()
            largest, relative = (
                float(value) if math.isfinite(value) else None
                for value in (gap.max(), gap.norm() / old.to(wide).norm())
            )
            yield TensorChange(name, old.numel(), differing, largest, relative)


def _differing(a: Tensor, b: Tensor) -> int:
    """Count by bits, so that NaN equals itself and 0.0 is not -0.0."""
    if a.dtype != b.dtype or not a.numel():
        return a.numel()
    ours, theirs = (tensor.reshape(-1, 1).contiguous().view(torch.uint8) for tensor in (a, b))
    return int((ours != theirs).any(dim=1).sum())
