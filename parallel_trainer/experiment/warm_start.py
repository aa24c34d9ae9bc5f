"""Initial weights from a file or from another run. A key that does not fit is listed, never skipped."""

import functools
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from parallel_trainer.config.schema import WarmStart
from parallel_trainer.data.folds import FoldId
from parallel_trainer.data.row_hashes import Seen
from parallel_trainer.data.source import seen_in
from parallel_trainer.runtime.weights import is_dense
from parallel_trainer.storage.files.tensors import read_seen, read_weights
from parallel_trainer.storage.fold.checkpoint import Checkpoints, read_checkpoint
from parallel_trainer.storage.fold.folder import FoldFolder
from parallel_trainer.storage.run.data_digests import input_hashes
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import group_of
from parallel_trainer.support.text import listing
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.loop.state import FoldState
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.model.layer_rules import matching, uncompiled
from parallel_trainer.training.types.fingerprint import hash_tensors

_KEY = "warm_start.path"
_ANY_FOLD = "any"
_WRAPPER = "module."  # from DistributedDataParallel


@dataclass(frozen=True)
class WarmWeights:
    """Tensors named `<fold>/model/<key>` and `<fold>/optimizer/<key>`, as the run folder's copy holds them."""

    tensors: dict[str, Tensor]
    files: Mapping[str, Path] = field(default_factory=dict)  # that they came from, by `<fold>`

    def seen(self, fold: Fold) -> Seen:
        """Return what the weights that this fold starts from were trained on, as far as that is known."""
        path = self.files.get(_ANY_FOLD) or self.files.get(str(fold.id)) or self.files.get(str(fold.id.bag))
        return (path and (read_seen(path) or _seen_by_its_run(path, fold.trial))) or Seen()

    @functools.cached_property
    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        hash_tensors(digest, self.tensors)
        return digest.hexdigest()


def load_warm_weights(config: WarmStart, folder: Path) -> WarmWeights:
    path = folder / Path(config.path).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist. Paths in a config are relative to its folder.", _KEY)
    if path.is_dir():
        return _from_run(RunFolder.open(path), config)
    if config.fold or config.trial or config.optimizer:
        raise InputError("warm_start's fold, trial and optimizer need a run folder, but its path is a file.", _KEY)
    tensors = {f"{_ANY_FOLD}/model/{name}": tensor for name, tensor in _from_file(path).items()}
    return WarmWeights(tensors, {_ANY_FOLD: path})


def _seen_by_its_run(path: Path, trial: Trial) -> Seen | None:
    """An older file does not say what it was trained on. But its run does, if it had these rows or some of them."""
    within = re.fullmatch(r"(.*)/trial-(\d+)/fold-(all|[\d.]+)/.+", path.resolve().as_posix())
    if not within or not (run := RunFolder(Path(within[1]))).exists():
        return None
    trained, digest = (
        run.splits().folds[FoldId.parse(within[3])].train,
        run.record["trials"][int(within[2]) - 1]["data"],
    )
    if digest != trial.source.description.digest:
        ours, theirs = input_hashes(trial), input_hashes((run.path, digest))
        if ours is None or theirs is None:
            return None
        trained = np.flatnonzero(np.isin(ours, theirs[trained]))
    return seen_in(trial.source, trained)


def apply_warm_start(fold: Fold, state: FoldState, warm: WarmWeights) -> None:
    config = fold.config.warm_start
    assert config is not None
    tensors = next(filter(None, (group_of(warm.tensors, str(own)) for own in (_ANY_FOLD, fold.id, fold.id.bag))), None)
    if not tensors and group_of(warm.tensors, str(fold.id._replace(member=1))):
        raise InputError(f"The folds of {config.path} are bags. Give this run the same split.bag.", _KEY)
    if not tensors:
        raise InputError(f"{config.path} has no finished fold {fold.id}. Train it, or set warm_start.fold.", _KEY)
    own, given = state.flat_model.state_dict(), group_of(tensors, "model")
    given = _renamed(given, own)
    ignored = matching(config.ignore, own | given, "warm_start.ignore")
    given = {name: tensor for name, tensor in given.items() if name not in ignored}
    _check_keys({name: tensor for name, tensor in own.items() if name not in ignored}, given, config.path)
    _check_constants(state.flat_model, own, given)
    state.flat_model.edit(lambda model: model.load_state_dict(given, strict=False))
    if config.optimizer:
        endings = tuple(f"/{name}" for name in ignored)
        try:
            state.load_optimizers({name: one for name, one in tensors.items() if not name.endswith(endings)})
        except KeyError as error:
            message = f"The optimizer of {config.path} has no {error}. Use the same optimizer as that run."
            raise InputError(message, "warm_start.optimizer") from None
        if state.average.is_wanted and not ignored:
            state.average.load_state_dict(group_of(tensors, "average"))
    for phase in state.phases:
        phase.schedule.skip(config.first_epoch - 1)
    state.progress.epoch = config.first_epoch - 1
    state.progress.steps = state.progress.epoch * fold.batches_per_epoch


def _renamed(given: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give keys the model's own names, whichever of the two was wrapped for DDP or compiled."""
    names = {uncompiled(name): name for name in own}
    given = {uncompiled(name): tensor for name, tensor in given.items()}
    if all(name.startswith(_WRAPPER) for name in given) and not all(name.startswith(_WRAPPER) for name in names):
        given = {name.removeprefix(_WRAPPER): tensor for name, tensor in given.items()}
    return {names.get(name, name): tensor for name, tensor in given.items()}


def _check_constants(flat_model: FlatModel, own: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> None:
    """Workers and checkpoints get only parameters of floats, and buffers. All else comes from the model's factory."""
    constants = {
        name for name, p in flat_model.module.named_parameters() if not (p.is_floating_point() or p.is_complex())
    }
    for name, tensor in given.items():
        if (name in constants or name.endswith("_extra_state")) and not torch.equal(tensor, own[name].cpu()):
            message = f'The warm start would change "{name}", which is neither a parameter of floats nor a buffer.'
            raise InputError(f"{message} Make it a buffer, or list it in warm_start.ignore.", _KEY)


def _check_keys(own: Mapping[str, Tensor], given: Mapping[str, Tensor], source: str) -> None:
    loaded = {own[name].data_ptr() for name in given if name in own}  # a tied weight is often saved once
    mismatches = {
        "missing from it": [name for name in own if name not in given and own[name].data_ptr() not in loaded],
        "not in the model": [name for name in given if name not in own],
        "of another shape": [
            f"{name} {tuple(tensor.shape)} for {tuple(own[name].shape)}"
            for name, tensor in given.items()
            if name in own and tensor.shape != own[name].shape
        ],
    }
    if lines := [f"  {kind}: {listing(names, limit=40)}\n" for kind, names in mismatches.items() if names]:
        fix = "Correct the model, or list what should not be loaded in warm_start.ignore."
        raise InputError(f"{source} does not fit the model.\n{''.join(lines)}{fix}", _KEY)


def _from_file(path: Path) -> Mapping[str, Tensor]:
    with path.open("rb") as file:
        if file.read(9)[8:] == b"{":
            return read_weights(path)
    try:
        content: Any = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, ValueError):
        content = None
    for wrapper in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if isinstance(content, Mapping):
        content = {
            k: v for k, v in content.items() if is_dense(v) or not (torch.is_tensor(v) or "_extra_state" in str(k))
        }
    if not isinstance(content, Mapping) or not content or not all(map(torch.is_tensor, content.values())):
        raise InputError(
            f"{path} is neither safetensors nor a state dict that loads without running code. "
            "Save it again with torch.save(model.state_dict(), path).",
            _KEY,
        )
    return content


def _from_run(run: RunFolder, config: WarmStart) -> WarmWeights:
    count = len(run.trial_numbers)
    if (config.trial is None and count > 1) or (config.trial or 1) > count:
        raise InputError(f"Set warm_start.trial to one of {run.path}'s trials, 1 to {count}.", "warm_start")
    trial = config.trial or 1
    is_bagged = bool(run.config(trial).split.bag)
    if config.fold and is_bagged:
        message = f"Fold {config.fold} of {run.path} is a bag. Set warm_start.path to one member's weights.safetensors."
        raise InputError(message, "warm_start.fold")
    started = [fold for fold in run.started_folds(trial, with_members=True) if fold.member or not is_bagged]
    folds = {_ANY_FOLD: FoldId.parse(str(config.fold))} if config.fold else {str(fold): fold for fold in started}
    tensors: dict[str, Tensor] = {}
    files = {}
    for label, fold in folds.items():
        folder = run.fold(trial, fold)
        if (result := folder.result()) and result["status"] == "finished":
            found = {f"model/{name}": tensor for name, tensor in read_weights(folder.weights).items()}
            found = _as_training_left_it(folder, result, found) if config.optimizer else found
            tensors |= {f"{label}/{name}": tensor for name, tensor in found.items()}
            files[label] = folder.weights
    if not tensors:
        raise InputError(f"{run.path} has no finished fold {config.fold or 'yet'}. Train it first.", _KEY)
    return WarmWeights(tensors, files)


def _as_training_left_it(
    folder: FoldFolder, result: Mapping[str, Any], reported: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return the optimizer's state, any average, and the weights that they go with, which are not that average."""
    path = Checkpoints(folder.path).newest
    saved = read_checkpoint(path) if path.exists() else None
    if saved is None or (saved[1]["epoch"], saved[1]["batch"]) != (result["reported_epoch"], 0):
        raise InputError(
            f"{folder.path} has no optimizer state for its reported epoch: only the last epoch's is kept. "
            "Set warm_start.optimizer to false.",
            "warm_start.optimizer",
        )
    return {k: v.clone() for k, v in saved[0].items() if k in reported or k.startswith(("optimizer/", "average/"))}
