"""The DATA of `predict` and `test`: other rows, in any form that suits the run."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from parallel_trainer.config.data import Data
from parallel_trainer.config.schema import Config
from parallel_trainer.config.sections import REFERENCE, Part
from parallel_trainer.data.loading import load_dataset_like, load_like, locate, open_data, with_conventions
from parallel_trainer.data.source import Source
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.runtime.arrays import LENGTHS
from parallel_trainer.storage.fold.preprocessing import Preprocessing
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing

NewRows = Any
"""A path, named arrays, a DataFrame, a tuple of the inputs and then any targets, or a Dataset or its factory."""

_PATH_ARGUMENTS = ("path", "root", "folder", "directory", "file")
_OBJECT = "<new rows>"


def load_new_rows(
    rows: NewRows,
    config: Config,
    loader: PartLoader,
    known: Preprocessing,
    overrides: Mapping[str, Any],
    *,
    labelled: bool,
) -> Source:
    data = config.data
    if data.dataset is not None:
        loader.objects = {**loader.objects, _OBJECT: rows}
        part = _dataset_part(rows, data.dataset, loader)
        table = locate(data.path, loader, "data.path") if data.path and "data.path" in overrides else None
        if table is None and isinstance(rows, Path) and _has_row_facts(rows, data, loader):
            table = rows
        return load_dataset_like(part, table, config, loader, known.targets, labelled=labelled)
    if not isinstance(rows, Path | Mapping | tuple) and not hasattr(rows, "columns"):
        raise InputError("This run was trained on arrays or a table, so it cannot take a Dataset. Give the same kind.")
    if hasattr(rows, "columns") and not known.from_table and data.input_names[0] not in rows.columns:
        rows = (rows,)
    if isinstance(rows, tuple):
        rows = _by_name(rows, data, from_table=known.from_table, labelled=labelled)
    if known.from_table and isinstance(rows, Mapping):
        import pandas as pd

        rows = pd.DataFrame(rows)
    config = with_conventions(config, known.conventions)
    return load_like(rows, config, loader, known.input_shapes, known.targets, key="DATA", labelled=labelled)


def _by_name(given: tuple[Any, ...], data: Data, *, from_table: bool, labelled: bool) -> dict[str, Any]:
    inputs = data.input_names
    if not from_table and len(given) < len(inputs) + labelled:  # lengths follow from the rows themselves
        inputs = [name for name in inputs if not name.endswith(LENGTHS)]
    named: dict[str, Any] = {}
    if from_table and hasattr(given[0], "columns"):
        named, inputs, given = {str(name): column.to_numpy() for name, column in given[0].items()}, [], given[1:]
    elif from_table and np.ndim(given[0]) == 2:
        given = (*given[0].T, *given[1:])
    if labelled and given and len(data.target_names) > 1 and len(given) == len(inputs) + 1:
        given = (*given[:-1], *np.asarray(given[-1]).T)
    names = [*inputs, *data.target_names] if labelled else inputs
    if len(names) != len(given):
        raise InputError(f"The run needs the arrays {listing(names)}, but was given {len(given)}.")
    return named | dict(zip(names, map(np.asarray, given), strict=True))


def _dataset_part(rows: NewRows, trained: Part, loader: PartLoader) -> Part:
    if isinstance(rows, Mapping | tuple) or hasattr(rows, "columns"):
        raise InputError("This run's rows come from data.dataset. Give a Dataset, or a path for its factory.")
    if not isinstance(rows, Path):
        return Part(name=_OBJECT)
    if not rows.exists() and (named := REFERENCE.fullmatch(str(rows))):
        location, attribute = named.groups()
        # A file is looked for where the command runs, and then beside the run's config.
        return Part(name=f"{Path(location).absolute() if Path(location).is_file() else location}:{attribute}")
    if not rows.exists():
        raise InputError(f"{rows} does not exist. Give a path, or a Dataset as file.py:callable.")
    factory, parameters = loader.find(trained, "data.dataset"), []
    with suppress(TypeError, ValueError):
        parameters = list(inspect.signature(factory).parameters)
    chosen = [name for name in _PATH_ARGUMENTS if name in parameters] or [
        name for name, value in trained.args.items() if isinstance(value, str) and (loader.folder / value).exists()
    ]
    if len(chosen) != 1:
        raise InputError(
            f"This run's rows come from data.dataset, and {trained.name} has no one argument that takes {rows}. "
            "Give a Dataset of the new rows as file.py:callable, or give the factory an argument called path."
        )
    return trained.model_copy(update={"args": trained.args | {chosen[0]: str(rows.absolute())}})


def _has_row_facts(path: Path, data: Data, loader: PartLoader) -> bool:
    """Tell whether the file that the factory is given is also one that we can read the ids or weights from."""
    if path.is_file() and (names := [name for name in (data.id, data.weights) if name]):
        with suppress(InputError), open_data(data, loader, path) as file:
            return any(map(file.has, names))
    return False
