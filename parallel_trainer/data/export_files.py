"""Reads a file that an export is given, with the readers of `predict`. An export imports this only for a path."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from parallel_trainer.config.data import Data
from parallel_trainer.config.schema import Config, Model
from parallel_trainer.config.sequences import Recordings, Sequences
from parallel_trainer.data import row_metadata
from parallel_trainer.data.formats.open import ArrayFile, Location, open_arrays
from parallel_trainer.data.inputs import Inputs, check_positions
from parallel_trainer.data.sequences.frames import Frames, open_videos
from parallel_trainer.runtime.rows import GIVEN, warn
from parallel_trainer.runtime.transformer import frame_of


def read_file(location: Location, manifest: dict[str, Any]) -> list[np.ndarray]:
    """Return an array for each input or, for a model of sequences, for each video. `manifest` is export.json."""
    if manifest["sequences"] is not None:
        sequences = Sequences(**manifest["sequences"])
        videos = open_videos(Recordings(path=os.fspath(location)), Path(), sequences, None, labelled=False)
        frames = Frames(videos, sequences.colours)
        return [frames.take(rows) for rows in np.split(np.arange(frames.shape[0]), frames.starts[1:-1])]
    config = Config.model_construct(data=Data(path=GIVEN, **manifest["data"]), model=Model(name="mlp"))
    with open_arrays(location if hasattr(location, "columns") else Path(location), "DATA", config.data) as file:
        check_positions(file.table, config.data, "DATA")
        if config.data.preprocess and not (file.table and file.table.verbatim):
            return [_as_given(file, config.data)]
        inputs = Inputs(file, config, other_rows=True)
    warn(inputs.warnings)
    return [entry.values for entry in inputs.each]


def _as_given(file: ArrayFile, data: Data) -> Any:
    if file.table is None:
        return np.array(file.read(data.input_names[0], "DATA"))
    file.table.holds_new_rows = True
    return frame_of(file.table, data.input_names, data.categorical)


def read_ids(path: Path, manifest: dict[str, Any], rows: int) -> np.ndarray | None:
    data = Data(path=GIVEN, **manifest["data"])
    if data.id is None:
        return None
    with open_arrays(path, "DATA", data) as file:
        return row_metadata.read_ids(file, data.id, rows) if file.has(data.id) else None
