"""An export's outputs for videos and recordings: one for each frame."""

import inspect
import os
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parallel_trainer.data.preprocessing.entries import from_entry
from parallel_trainer.data.sequences.windows import CENTRE, Cutter, cropped
from parallel_trainer.inference.exported.rows import dtype_of, importing_readers
from parallel_trainer.training.model.calls import pick, step_through


def read_videos(given: Sequence[Any], preprocessing: dict[str, Any], manifest: dict[str, Any]) -> list[np.ndarray]:
    """Return each video's frames, as far as the run keeps them and in its order of colours."""
    own = SimpleNamespace(**preprocessing["sequences"])
    if not isinstance(given[0], str | os.PathLike):
        videos = [np.asarray(video)[:: own.every] for video in given]
        return [one[:, ::-1] if own.colours == "bgr" else one[:, None] if one.ndim == 1 else one for one in videos]
    with importing_readers():
        from parallel_trainer.config.sequences import Recordings, Sequences
        from parallel_trainer.data.sequences.frames import Frames, open_videos

    recordings, sequences = Recordings(path=os.fspath(given[0])), Sequences(**manifest["sequences"])
    frames = Frames(open_videos(recordings, Path(), sequences, None, labelled=False), own.colours)
    return [frames.take(rows) for rows in np.split(np.arange(frames.shape[0]), frames.starts[1:-1])]


def score_frames(model: nn.Module, video: np.ndarray, preprocessing: dict[str, Any], field: str | int | None) -> Tensor:
    """Score by streaming, or each frame from the window that ends on it."""
    own, scaling = SimpleNamespace(**preprocessing["sequences"]), from_entry(preprocessing["inputs"][0])
    config: Any = SimpleNamespace(sequences=own)
    if own.crop:
        video = cropped(video, CENTRE, *np.broadcast_to(own.crop, 2), flip=False)
    frames = torch.tensor(np.ascontiguousarray(scaling.apply(video) if scaling else video)).to(dtype_of(preprocessing))
    rows, carries = np.arange(len(frames)), "state" in inspect.signature(model.forward).parameters
    if own.streaming:
        windows = rows.take(rows[:: own.length, None] + np.arange(own.length), mode="clip")
    else:
        windows = Cutter(np.array([0, len(frames)]), own.length, own.step).ending(rows)
    outputs, state = [], None
    for window in windows:
        steps, state = [], state if own.streaming else None
        for chunk in frames[window.copy()][None].split(own.truncate or own.length, dim=1):
            state = state if own.remember in ("both", "evaluation") else None
            output, state = step_through(config, model, chunk, state, carries=carries)
            shape = preprocessing["target_shape"] or [preprocessing["outputs"]]
            steps.append(pick(output, field, "model.output").reshape(-1, *shape))
        outputs += steps if own.streaming else [steps[-1][-1:]]
    return torch.cat(outputs)[: len(frames)]
