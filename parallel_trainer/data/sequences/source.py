"""Windows of frames, as the `Source` that training reads."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from parallel_trainer.config.schema import Config
from parallel_trainer.config.sequences import Recordings, Sequences
from parallel_trainer.data.sequences.frames import Frames, Video, checked, open_videos, stored_digest
from parallel_trainer.data.source import Description, Scalings, values_digest
from parallel_trainer.data.targets import Targets, interpret
from parallel_trainer.runtime.arrays import blocks
from parallel_trainer.runtime.preprocessing import Scaling, fit_scaling
from parallel_trainer.runtime.windows import Cutter, Windows, cropped
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing

_MOST_DECODED = 4096  # images, spread evenly, for the digest and for each fold's normalisation


class SequenceSource:
    """`known` is the task that a model was trained on, when `recordings` holds other videos for it."""

    def __init__(
        self,
        config: Config,
        folder: Path,
        recordings: Recordings | None = None,
        known: Targets | None = None,
        *,
        labelled: bool = True,
    ) -> None:
        assert config.sequences is not None
        self._config = own = config.sequences
        self.warnings: list[str] = []
        self.row_hashes = None
        self._normalize = config.data.normalize != "none"
        recordings = recordings or Recordings(path=str(config.data.path), labels=own.labels, index=own.index)
        count = own.label_count or (known.outputs if known and not own.only_labels else None)
        videos = open_videos(recordings, folder, own, count, labelled=labelled)
        if known is None and not own.boundary and not config.is_streaming:
            _refuse_short(videos, own)
        held_out_from = sum(len(video.frames) for video in videos)
        if known is None and own.validation:
            videos += _validation_videos(videos, own.validation, folder, own)
        if labelled:  # rows to predict are read once, and hashed for nothing
            videos = checked(videos, config.data.cache)
        self.frames = frames = Frames(videos, own.colours)
        self.slow = any(video.store.slow for video in videos)
        self.cutter = Cutter(frames.starts, own.length, own.step)
        rows, lengths = np.arange(frames.shape[0]), np.diff(frames.starts)
        targets = known
        if labelled or targets is None:
            targets = interpret(_joined_labels(videos), config)
        if known is not None:
            targets = replace(known, values=targets.values if labelled else None)
        self._crop = _crop_size(frames.shape[1:], own)
        self.description = Description(
            len(rows),
            (self._input_shape(),),
            config.data.channels or ("first" if own.per_step or own.axes or frames.ndim > 2 else "last"),
            targets,
            np.repeat([video.name for video in videos], lengths),
            values_digest(np.append(lengths, held_out_from), targets.values, self._frames_digest(rows)),
            ids=np.array([f"{video.name}-{frame + 1}" for video in videos for frame in video.frames]),
            validation=rows[held_out_from:] if held_out_from < len(rows) else None,
            stored_digest=stored_digest(videos) if labelled and len(self._some(rows)) < len(rows) else None,
        )

    def check_unchanged(self) -> None:
        """Each frame is checked as it is read."""

    def fit(self, rows: np.ndarray) -> Scalings:
        if self._config.pixel_mean is not None:
            mean = np.reshape(self._config.pixel_mean, (-1, *[1] * (self.frames.ndim - 2)))
            return [Scaling(mean, np.ones_like(mean))]
        frames: Any = self.frames
        return [fit_scaling(frames, self._some(rows), "first") if self._normalize else None]

    def fetch(self, rows: np.ndarray, training: bool, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Read a `Windows.request`, or the windows that end at some rows."""
        request = Windows.of(self.cutter.ending(rows)).request if rows.ndim == 1 else rows
        frames, values = self.frames.take(request[:, :-1]), self.description.targets.values
        if self._crop is not None:
            frames = np.stack(
                [
                    cropped(*pair, *self._crop, flip=self._config.flip)
                    for pair in zip(frames, request[:, -1].tolist(), strict=True)
                ]
            )
        return frames, np.zeros(frames.shape[:2], np.int64) if values is None else values[request[:, :-1]]

    def assemble(
        self, fetched: tuple[np.ndarray, np.ndarray], scalings: Scalings, dtype: torch.dtype
    ) -> tuple[Any, Any]:
        (frames, values), (scaling,) = fetched, scalings
        target = torch.from_numpy(values)
        inputs = torch.from_numpy(scaling.apply(frames) if scaling else frames).to(dtype, copy=True)
        return inputs.contiguous(), target.to(dtype, copy=True) if target.is_floating_point() else target

    def restore(self, rows: np.ndarray, outputs: Any, targets: Any, scalings: Scalings) -> tuple[Any, Any]:
        return outputs, targets

    def _input_shape(self) -> tuple[int, ...]:
        """Return the shape of what the model is given for one row."""
        own, frame = self._config, self.frames.shape[1:]
        frame = frame if self._crop is None else (*frame[:-2], *self._crop)
        shape = (min(own.length, own.truncate or own.length), *frame)
        if own.axes is not None and len(own.axes) != len(shape) + 1:
            raise InputError(f"The input has {len(shape) + 1} axes. List them all.", "sequences.axes")
        return frame if own.per_step else tuple(shape[axis - 1] for axis in own.axes[1:]) if own.axes else shape

    def _some(self, rows: np.ndarray) -> np.ndarray:
        return rows[:: -(-len(rows) // _MOST_DECODED)] if self.slow else rows

    def _frames_digest(self, rows: np.ndarray) -> np.ndarray:
        rows = self._some(rows)
        cuts = blocks(len(rows), int(np.prod(self.frames.shape[1:])))
        return np.array([values_digest(self.frames.take(rows[cut])) for cut in cuts])


def _validation_videos(training: list[Video], recordings: Recordings, folder: Path, config: Sequences) -> list[Video]:
    recordings = recordings.model_copy(update={"labels": recordings.labels or config.labels})
    known = None if config.only_labels or training[0].labels is None else training[0].labels.shape[-1]
    videos = open_videos(recordings, folder, config, config.label_count or known, labelled=True)
    if shared := {video.name for video in videos} & {video.name for video in training}:
        message = f"The videos {listing(sorted(shared))} are in both training and validation. Keep each on one side."
        raise InputError(message, "sequences.validation")
    return videos


def _refuse_short(videos: list[Video], config: Sequences) -> None:
    span = (config.length - 1) * abs(config.step) + 1
    if short := [f"{video.name} ({len(video.frames)})" for video in videos if len(video.frames) < span]:
        raise InputError(
            f"A window spans {span} frames, and these videos have fewer: {listing(short)}. "
            "Set sequences.boundary to true, shorten the windows, or remove the videos.",
            "sequences.length",
        )


def _joined_labels(videos: list[Video]) -> np.ndarray:
    labels = {video.name: video.labels for video in videos if video.labels is not None}
    shapes = {own.shape[1:]: name for name, own in labels.items()}
    if len(shapes) > 1:
        found = listing(f'{shape} in "{name}"' for shape, name in shapes.items())
        raise InputError(f"A frame's labels differ in shape: {found}. Give every video the same columns.", "sequences")
    return np.concatenate(list(labels.values()))


def _crop_size(frame: tuple[int, ...], config: Sequences) -> tuple[int, int] | None:
    if config.pixel_mean is not None and len(config.pixel_mean) != frame[0]:
        raise InputError(f"A frame has {frame[0]} channels. Give a mean for each.", "sequences.pixel_mean")
    if len(frame) != 3 and (config.crop or config.flip or config.colours == "bgr"):
        message = (
            f"crop, flip and colours need frames of (channels, height, width), but these are {frame}. Remove them."
        )
        raise InputError(message, "sequences")
    if not config.crop and not config.flip:
        return None
    height, width = config.crop if isinstance(config.crop, list) else [config.crop] * 2 if config.crop else frame[1:]
    if height > frame[1] or width > frame[2]:
        raise InputError(f"The frames are only {frame[1]} high and {frame[2]} wide. Crop less.", "sequences.crop")
    return height, width
