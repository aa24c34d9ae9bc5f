"""Backpropagation through time for a shard of windows: truncation, recurrent state, and the loss over steps.

A model carries state if its `forward` has a parameter called `state`. It then returns `(output, state)`, where the
state is a tensor, or a tuple or dict of them, with the row as the first axis. None and zeros both mean a new start.
A stream's state belongs to the batch slot, not the worker: a shard gets it and hands it back.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.config.schema import Config
from parallel_trainer.objectives.terms import scaled
from parallel_trainer.runtime.calls import pick, step_through, takes
from parallel_trainer.runtime.predicting import join
from parallel_trainer.runtime.windows import Windows
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import from_dicts, leaves, map_leaves
from parallel_trainer.support.transfers import upload
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.passes.forward import Pass, score
from parallel_trainer.training.passes.reader import Reader
from parallel_trainer.training.types.shards import Round, Shard, ShardExtras, Subset


class WindowReader(Reader):
    """Reads the windows that a shard is given, in place of its rows."""

    def expect(self, shards: Iterable[Shard]) -> None:
        super().expect(map(_as_request, shards))

    def read(self, shard: Shard, seed: int) -> tuple[Any, Any]:
        return super().read(_as_request(shard), seed)


def reader_for(fold: Fold, device: torch.device) -> Reader:
    return (WindowReader if fold.config.sequences else Reader)(fold, device)


def unroll(
    trial: Trial,
    model: nn.Module,
    shard: Shard,
    read: Callable[[Shard], tuple[Any, Any]],
    precision: Callable[[], AbstractContextManager[Any]],
) -> Iterator[Pass]:
    """Yield a pass for each chunk of truncated BPTT, with the outputs and targets that are to be scored."""
    config, sequences = trial.config, trial.config.sequences
    assert sequences is not None
    remembers = sequences.remember in ("both", "training" if shard.subset == Subset.TRAINING else "evaluation")
    state, carries = None, takes(model.forward, "state")
    for windows in _chunks(config, shard):
        inputs, target = read(shard._replace(windows=windows))
        counts = torch.ones(target.shape[:2], dtype=torch.bool) if windows is None else torch.from_numpy(windows.counts)
        if windows is not None and windows.carried is not None:
            state = from_dicts(functools.partial(_on, target.device), windows.carried)
        chunk = sequences.truncate or sequences.length
        for first in range(0, sequences.length, chunk):
            steps = slice(first, first + chunk)
            with precision():
                output, state = step_through(sequences, model, inputs[:, steps], state, carries=carries)
                done = _apply_loss(
                    trial, model, pick(output, config.model.output, "model.output"), target, counts, steps, shard.subset
                )
            state = _detached(state, len(target)) if carries and remembers else None
            yield done._replace(state=state)


def _chunks(config: Config, shard: Shard) -> Iterator[Windows | None]:
    """A stream is evaluated a whole video to a shard. None stands for the windows that end at the shard's rows."""
    if shard.windows is not None or not config.is_streaming:
        yield shard.windows
        return
    assert config.sequences is not None
    for first in range(0, len(shard.rows), config.sequences.length):
        places = np.arange(first, first + config.sequences.length)[None]
        yield Windows.of(shard.rows.take(places, mode="clip"))._replace(counts=places < len(shard.rows))


def _apply_loss(
    trial: Trial, model: nn.Module, output: Any, target: Tensor, counts: Tensor, steps: slice, subset: int
) -> Pass:
    """Apply the loss to one chunk's output, as `sequences.loss` says."""
    config, sequences = trial.config, trial.config.sequences
    assert sequences is not None
    chunk, is_last = range(sequences.length)[steps], steps.stop >= sequences.length
    output = _by_step(output, len(chunk), trial)
    here = slice(chunk.stop - output.shape[1], chunk.stop)  # a one-step output meets the last step's labels
    shown = counts if config.is_streaming else counts & (torch.arange(sequences.length) == sequences.length - 1)
    scored = (
        counts & (torch.arange(1, sequences.length + 1) == counts.sum(1, keepdim=True))
        if sequences.loss == "last"
        else counts
    )
    terms, cases = [], int(scored[:, here].sum())
    if cases and subset != Subset.UNLABELLED:
        terms = score(trial, model, *_picked(scored[:, here], output, target[:, here]), cases, None, subset)
    if sequences.loss == "sum":  # each sequence weighs as one step does, and only once
        share = int(counts.any(1).sum()) / max(1, cases) * (chunk.start == 0)
        terms = [term._replace(weight=scaled(term.weight, share)) for term in terms]
    if not (is_last or config.is_streaming) or not shown[:, here].any():
        return Pass(None, None, terms)
    return Pass(*_picked(shown[:, here], output, target[:, here]), terms)


def _picked(mask: Tensor, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Index by a mask on the CPU. Given the mask itself, torch would wait for a GPU."""
    rows, steps = upload(mask.nonzero(), output.device).unbind(1)
    return output[rows, steps], target[rows, steps]


def _on(device: torch.device, array: np.ndarray) -> Tensor:
    return upload(torch.tensor(array), device)


def _by_step(output: Any, steps: int, trial: Trial) -> Tensor:
    """Return the output as (rows, steps, …), where a one-step output has one step."""
    rank = 2 + max(1, len(trial.source.description.targets.shape))
    if isinstance(output, Tensor) and output.ndim == rank - 1:
        output = output[:, None]
    if (
        not isinstance(output, Tensor)
        or output.ndim != rank
        or output.shape[1] not in (steps, steps if trial.config.is_streaming else 1)
    ):
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(
            f"The model gives {found} for {steps} steps. Give (rows, steps, outputs) or, unless the sampler is "
            "sequential, (rows, outputs) for the last step. For a model of single frames, set sequences.per_step.",
            "model",
        )
    return output


def _detached(state: Any, rows: int) -> Any:
    parts = (part for _, part in leaves(state, is_leaf=lambda part: part is None))
    if not all(isinstance(part, Tensor) and part.shape[:1] == (rows,) for part in parts):
        message = "The model's state must be tensors with the row as their first axis. Transpose an LSTM's."
        raise InputError(message, "model")
    return map_leaves(Tensor.detach, state)


def _as_request(shard: Shard) -> Shard:
    return shard if shard.windows is None else shard._replace(rows=shard.windows.request)


class RecurrentState:
    def __init__(self) -> None:
        self._arrays: Any = None  # with a row for each slot

    def attach_to(self, round_: Round) -> Round:
        """Return the round with each shard's slots' state, zeroed where a slot begins a new video."""
        if self._arrays is None:
            return round_
        (batch,), first, shards = round_, 0, []
        for shard in batch:
            shards.append(self._given(shard, slice(first, first + len(shard.rows))))
            first += len(shard.rows)
        return [shards]

    def collect(self, extras: list[ShardExtras]) -> None:
        self._arrays = join([extra.carried for extra in extras])

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(array) for name, array in leaves(self._arrays, "state")}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        tree: dict[str, Any] = {}
        for path, tensor in tensors.items():
            *parents, name = path.split("/")
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[name] = tensor.numpy()
        self._arrays = tree.get("state")

    def _given(self, shard: Shard, slots: slice) -> Shard:
        def own(array: np.ndarray) -> np.ndarray:
            rows = array[slots].copy()
            rows[~shard.windows.continues] = 0
            return rows

        return shard._replace(windows=shard.windows._replace(carried=map_leaves(own, self._arrays)))
