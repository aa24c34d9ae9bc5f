"""`diff`: what differs between two runs, from their folders alone. It runs none of their code."""

import difflib
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.config.keys import flatten
from parallel_trainer.data.folds import FoldId, pick_fold
from parallel_trainer.experiment.identity import CODE, DATA, OBJECT, ROWS, Identity
from parallel_trainer.interface.audit import Difference, FoldDifference, TensorChange
from parallel_trainer.interface.events import Emit
from parallel_trainer.interface.requests import FoldLabel, TrialChoice
from parallel_trainer.storage.files.arrays import read_arrays
from parallel_trainer.storage.files.tensors import read_weights
from parallel_trainer.storage.fold.folder import FoldFolder
from parallel_trainer.storage.results.summary import chosen_trial
from parallel_trainer.storage.run.data_digests import changed_places
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.storage.run.record import DIGEST, differences, latest_platform
from parallel_trainer.support.errors import InputError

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
        for started in runs[0].started_folds(number, with_members=True)
        if started in runs[1].started_folds(number, with_members=True) and wanted in (None, started.bag)
    ]
    if wanted is not None and not folds:
        raise InputError(f"Fold {wanted} has not been trained in both runs. Train it, or leave --fold out.")
    platforms = [latest_platform(run.record) for run in runs]
    platform = differences(*platforms) + [
        f"{run.path} changed its platform on the way: {'; '.join(change['changes'])}"
        for run in runs
        for change in run.record["platform_changes"]
    ]
    identities = Identity.of_folder(runs[0]), Identity.of_folder(runs[1])
    config = _config(identities, trials[0])
    data = _data(runs, identities, trials)
    if not data and not any(change.startswith("split.") for change in config) and _digests(identities, ROWS):
        data = ["the folds hold other rows"]
    return Difference(a, b, config, data, [*_code(identities), *_digests(identities, OBJECT)], platform, folds)


def _config(identities: tuple[Identity, Identity], trial: int) -> list[str]:
    """The keys say which settings differ; the configs have the values of those that are at their default."""
    old, new = ({k: v for k, v in own.description.items() if not k.startswith(DIGEST)} for own in identities)
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    for identity, settings in zip(identities, (old, new), strict=True):
        resolved = flatten(identity.config(trial).model_dump())
        settings |= {
            key: resolved[key] for key in [*changed, "train.epochs"] if key in resolved and key not in settings
        }
    return differences(old, new)


def _digests(identities: tuple[Identity, Identity], prefix: str, but: tuple[str, ...] = ()) -> list[str]:
    old, new = (
        {key: value for key, value in own.run_key.items() if key.startswith(prefix) and not key.startswith(but)}
        for own in identities
    )
    return differences(old, new)


def _data(runs: tuple[RunFolder, RunFolder], identities: tuple[Identity, Identity], trials: list[int]) -> list[str]:
    found = _digests(identities, DIGEST, but=(DATA, ROWS, CODE, OBJECT))
    for digests in dict.fromkeys(tuple(run.record["trials"][trial - 1]["data"] for run in runs) for trial in trials):
        if digests[0] != digests[1]:
            places = changed_places((runs[0].path, runs[1].path), (digests[0], digests[1]))
            found += [f"the data's values changed in the {place}" for place in places] or ["the data's values changed"]
    return found


def _code(identities: tuple[Identity, Identity]) -> Iterator[str]:
    old, new = (identity.files for identity in identities)
    for name in sorted({*old, *new}):
        if name not in old or name not in new:
            yield f"{name} is only in run {'A' if name in old else 'B'}"
        elif old[name] != new[name]:
            yield from _changed_lines(name, *(own[name].decode(errors="replace").splitlines() for own in (old, new)))


def _changed_lines(name: str, old: list[str], new: list[str]) -> Iterator[str]:
    hunks = [code for code in difflib.SequenceMatcher(None, old, new).get_opcodes() if code[0] != "equal"]
    if not hunks:
        yield f"{name} changed"
    for _, old_start, old_stop, start, stop in hunks[:_MOST_LINES]:
        lines = [*(f"- {line}" for line in old[old_start:old_stop]), *(f"+ {line}" for line in new[start:stop])]
        shown = lines if len(lines) <= _MOST_LINES else [*lines[:_MOST_LINES], "…"]
        yield "\n".join([f"{name}:{start + 1}", *shown])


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
            change = (new.to(wide) - old.to(wide)).abs()
            largest, relative = (
                float(value) if math.isfinite(value) else None
                for value in (change.max(), change.norm() / old.to(wide).norm())
            )
            yield TensorChange(name, old.numel(), differing, largest, relative)


def _differing(a: Tensor, b: Tensor) -> int:
    """Count by bits, so that NaN equals itself and 0.0 is not -0.0."""
    if a.dtype != b.dtype or not a.numel():
        return a.numel()
    ours, theirs = (tensor.reshape(-1, 1).contiguous().view(torch.uint8) for tensor in (a, b))
    return int((ours != theirs).any(dim=1).sum())


def parting(a: FoldFolder, b: FoldFolder, *, to_the_end: bool) -> tuple[int, list[str]] | None:
    """Return the first epoch that differs, 0 for the initial weights, and the entries that differ there.

    With `to_the_end`, an epoch that only one of them has counts as a difference.
    """
    initial = [(folder.result() or {}).get("initial_fingerprint") for folder in (a, b)]
    if all(initial) and initial[0] != initial[1]:
        return 0, ["initial_fingerprint"]
    for ours, theirs in itertools.zip_longest(a.history(), b.history()):
        if ours is None or theirs is None:
            return ((ours or theirs)["epoch"], ["the whole line"]) if to_the_end else None
        if keys := differing_keys(ours, theirs):
            return ours["epoch"], keys
    return None


def differing_keys(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    """Times and origins never count, nor absent metrics, nor an entry that only a later version writes."""
    keys = (a.keys() & b.keys() | {"fingerprint"}) - {"seconds", "reused_from", "absent"}
    ours, theirs = (flatten({key: side.get(key) for key in keys}) for side in (a, b))
    titles = [*a.get("absent", ()), *b.get("absent", ())]
    absent = tuple(f"{group}.{title}/" for group in ("train", "validation") for title in titles)
    return [
        key
        for key in sorted(ours | theirs)
        if json.dumps(ours.get(key)) != json.dumps(theirs.get(key)) and not f"{key}/".startswith(absent)
    ]
