"""Builds the source that a config's `data` section describes."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from parallel_trainer.config.built_in import DIGITS
from parallel_trainer.config.data import Data
from parallel_trainer.config.schema import Config
from parallel_trainer.config.sections import is_object
from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.dataset_source import DatasetSource
from parallel_trainer.data.files import ArrayFile, Location, open_arrays
from parallel_trainer.data.source import Collate, Source
from parallel_trainer.data.targets import Targets
from parallel_trainer.errors import InputError
from parallel_trainer.parts.library import Library


def locate(path: str, library: Library, key: str) -> Location:
    if is_object(path):
        return library.object(path, key)
    return path if path == DIGITS else library.folder / Path(path).expanduser()


def load_source(config: Config, library: Library) -> Source:
    path = config.data.path
    with open_arrays(locate(path, library, "data.path"), "data.path") if path else nullcontext() as file:
        if config.data.dataset is not None:
            return DatasetSource(library, config, file, _collate(config, library))
        assert file is not None
        return ArraySource(file, config, _collate(config, library))


def resolve_data(data: Data, source: Source) -> Data:
    """Fill in the defaults that followed from the data."""
    targets = source.description.targets
    found: dict[str, Any] = {"task": targets.task, "channels": source.description.channels}
    if isinstance(source, ArraySource):
        names = data.input_names
        found["inputs"] = data.inputs if data.keywords else names if len(names) > 1 else names[0]
        found["input_types"] = {n: "float" if f else "integer" for n, f in zip(names, source.floats, strict=True)}
        found["classes"] = list(targets.classes) if targets.classes and not targets.shape else None
    return data.model_copy(update=found)


def load_like(
    location: Location,
    config: Config,
    library: Library,
    input_shapes: tuple[tuple[int, ...], ...],
    known: Targets,
    *,
    key: str,
    labelled: bool = True,
) -> Source:
    """Load other rows, such as a test set, as the resolved `config` loaded the training data."""
    with open_arrays(location, key) as file:
        config = config.model_copy(update={"data": _as_far_as_present(config.data, file, labelled)})
        source = ArraySource(file, config, _collate(config, library), known, labelled=labelled)
    if source.description.input_shapes != input_shapes:
        raise InputError(
            f"Rows of {file.label} have the shapes {list(source.description.input_shapes)}, but the training "
            f"data's have {list(input_shapes)}. Prepare both in the same way.",
            key,
        )
    return source


def _as_far_as_present(data: Data, file: ArrayFile, labelled: bool) -> Data:
    """Other rows are not split, so they need no groups; they may come with ids and weights or without."""
    ids = data.id if data.id and file.has(data.id) else None
    weights = data.weights if labelled and data.weights and file.has(data.weights) else None
    return data.model_copy(update={"groups": None, "id": ids, "weights": weights})


def _collate(config: Config, library: Library) -> Collate | None:
    return library.function(config.data.collate, "data.collate") if config.data.collate else None
