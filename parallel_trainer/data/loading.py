"""Builds the source that a config's `data` section describes."""

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from parallel_trainer.config.built_in import DIGITS
from parallel_trainer.config.data import Data
from parallel_trainer.config.schema import Config
from parallel_trainer.config.sections import Part, is_object
from parallel_trainer.config.sequences import Recordings
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.dataset_source import DatasetSource
from parallel_trainer.data.formats.open import ArrayFile, Location, open_arrays
from parallel_trainer.data.inputs import check_positions
from parallel_trainer.data.permuting import permuted
from parallel_trainer.data.sequences.source import SequenceSource
from parallel_trainer.data.source import Source
from parallel_trainer.data.targets import Targets
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.runtime.arrays import LENGTHS
from parallel_trainer.runtime.batches import Collate, in_any_form
from parallel_trainer.support.errors import InputError


def locate(path: str | list[str], loader: PartLoader, key: str) -> Location:
    if isinstance(path, list):
        return [loader.folder / Path(name).expanduser() for name in path]
    if is_object(path):
        return loader.object(path, key)
    return path if path == DIGITS else loader.folder / Path(path).expanduser()


def open_data(
    data: Data, loader: PartLoader, location: Location = None, key: str = "data.path"
) -> AbstractContextManager[ArrayFile]:
    """Open `data.path`, or another place that is written in the same way."""
    if isinstance(data.cache, str):
        data = data.model_copy(update={"cache": str(loader.folder / Path(data.cache).expanduser())})
    return open_arrays(locate(data.path or "", loader, key) if location is None else location, key, data)


def load_source(config: Config, loader: PartLoader) -> Source:
    if config.sequences:
        return SequenceSource(config, loader.folder)
    opener = functools.partial(open_data, config.data, loader)
    if config.data.dataset is not None:
        return DatasetSource(loader, config, opener if config.data.path else None, _collate(config, loader))
    with opener() as file:
        source = ArraySource(file, config, _collate(config, loader))
    seed = config.data.permute_targets
    return source if seed is None else permuted(source, seed, config.split.group_duplicates)


def resolve_data(data: Data, source: Source) -> Data:
    """Fill in the defaults that followed from the data."""
    targets = source.description.targets
    found: dict[str, Any] = {"task": targets.task, "channels": source.description.channels}
    if isinstance(source, ArraySource):
        found |= source.found
    if isinstance(source, ArraySource | SequenceSource):
        found["classes"] = list(targets.classes) if targets.classes and not targets.shape else None
    return data.model_copy(update=found)


def with_conventions(config: Config, conventions: Mapping[str, Any]) -> Config:
    """Have other tables read by the training table's `Table.conventions`."""
    data = config.data.model_copy(update={"table": config.data.table.model_copy(update=conventions)})
    return config.model_copy(update={"data": data})


def load_like(
    location: Location,
    config: Config,
    loader: PartLoader,
    input_shapes: tuple[tuple[int, ...], ...],
    known: Targets,
    *,
    key: str,
    labelled: bool | None = True,
) -> Source:
    """Load other rows, such as a test set, as the resolved `config` loaded the training data.

    With `labelled` None, they are read with their targets if they have any.
    """
    if config.sequences:
        if not isinstance(location, Path):
            raise InputError("This run was trained on sequences. Give the path of frame folders, LMDB or HDF5.", key)
        recordings = Recordings(path=str(location.absolute()), labels=config.sequences.labels)
        videos = SequenceSource(config, loader.folder, recordings, known, labelled=labelled is not False)
        return _same_shapes(videos, input_shapes, [0], str(location), key)
    with open_data(config.data, loader, location, key) as file:
        check_positions(file.table, config.data, key)
        labelled = _has_targets(file, config.data) if labelled is None else labelled
        config = config.model_copy(update={"data": _as_far_as_present(config.data, file, labelled)})
        source = ArraySource(file, config, _collate(config, loader), known, labelled=labelled)
    free = [int(entry.names[0] + LENGTHS in config.data.input_names) for entry in source.inputs]  # of any length
    return _same_shapes(source, input_shapes, free, file.label, key)


def _has_targets(file: ArrayFile, data: Data) -> bool:
    if not data.target_names:  # its loss needs none
        return True
    if file.table is None:
        return any(map(file.has, data.target_names))
    columns = filter(None, map(file.table.find, file.table.expanded(data.target_names)))
    return any(not column.missing.all() for column in columns)


def _same_shapes(
    source: Source, input_shapes: tuple[tuple[int, ...], ...], free: list[int], label: str, key: str
) -> Source:
    """`free` says, for each input, how many of its first axes may differ."""
    shapes = source.description.input_shapes
    if len(shapes) != len(input_shapes) or any(
        a[n:] != b[n:] for a, b, n in zip(shapes, input_shapes, free, strict=True)
    ):
        raise InputError(
            f"Rows of {label} have the shapes {list(shapes)}, but the training data's have "
            f"{list(input_shapes)}. Prepare both in the same way.",
            key,
        )
    return source


def load_dataset_like(
    part: Part, table: Location, config: Config, loader: PartLoader, known: Targets, *, labelled: bool
) -> Source:
    """Load other rows for a model that was trained on a Dataset. `table` may hold their ids and weights."""
    opener = None if table is None else functools.partial(open_data, config.data, loader, table, "DATA")
    with opener() if opener else nullcontext() as file:
        data = _as_far_as_present(config.data, file, labelled).model_copy(update={"dataset": part})
    config = config.model_copy(update={"data": data})
    return DatasetSource(loader, config, opener, _collate(config, loader), known, labelled=labelled)


def _as_far_as_present(data: Data, file: ArrayFile | None, labelled: bool) -> Data:
    """Other rows may come with ids, groups and weights, or without."""
    wanted = {"id": data.id, "groups": labelled and data.groups, "weights": labelled and data.weights}
    return data.model_copy(update={k: name if file and name and file.has(name) else None for k, name in wanted.items()})


def _collate(config: Config, loader: PartLoader) -> Collate | None:
    collate = loader.function(config.data.collate, "data.collate") if config.data.collate else None
    return functools.partial(in_any_form, collate) if config.model.lightning and config.data.dataset else collate
