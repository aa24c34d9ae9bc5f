"""Turns a config that holds Python objects into plain data, and a table of the objects that it names."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parallel_trainer.config import yaml_text
from parallel_trainer.config.loading import ConfigFile, read_config
from parallel_trainer.runtime.arrays import dense
from parallel_trainer.support.errors import InputError, loader_refusal

PathLike = str | os.PathLike[str]

_CALLED = (
    "model",
    "fit",
    "loss",
    "metrics",
    "dataset",
    "validation",
    "collate",
    "transform",
    "preprocess",
    "augment",
    "constraint",
    "callbacks",
    "optimizer",
    "schedule",
    "name",
)


class Objects:
    def __init__(self) -> None:
        self.named: dict[str, Any] = {}

    def add(self, value: object, label: str) -> str:
        """Return the name, such as `<model>`, that stands for `value` in a config."""
        for name, known in self.named.items():
            if known is value:
                return name
        name, count = f"<{label}>", 1
        while name in self.named:
            count += 1
            name = f"<{label} {count}>"
        self.named[name] = value
        return name

    def plain(self, value: Any, key: str = "", depth: int = 0) -> Any:
        """Return `value` with NumPy's numbers, tuples and paths made plain, and the user's parts named."""
        if depth > yaml_text.MAX_DEPTH:
            raise InputError(f"The config is nested more than {yaml_text.MAX_DEPTH} levels deep. Flatten it.")
        if isinstance(value, os.PathLike):
            return os.fspath(Path(value).absolute())
        if key == "split.test" and (isinstance(value, tuple | Mapping) or getattr(value, "shape", None)):
            return self._test_rows(value)
        if isinstance(value, Mapping):
            return {name: self.plain(item, f"{key}.{name}".lstrip("."), depth + 1) for name, item in value.items()}
        if isinstance(value, list | tuple | range):
            return [self.plain(item, key, depth + 1) for item in value]
        if hasattr(value, "tolist"):
            return value.tolist()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        _refuse_loaders(value)
        if ".args." in key or key.rpartition(".")[2] not in _CALLED:
            raise InputError(
                f"{key} is a {type(value).__name__}, which a config cannot hold. Use numbers, text, lists and "
                "dicts, or bind it to the part with functools.partial."
            )
        label = getattr(value, "__name__", type(value).__name__).strip("<>")
        return _import_path(value) or self.add(value, label)

    def arrays(self, data: Any, groups: Any = None) -> dict[str, Any]:
        """Return the `data` keys for a file, `(x, y)`, a mapping of arrays, a DataFrame, a Dataset or two."""
        settings: dict[str, Any] = {}
        _refuse_loaders(data)
        if isinstance(data, tuple) and len(data) == 2 and all(_is_torchs(one, "Dataset") for one in data):
            data, settings["data.validation"] = data[0], self.add(data[1], "validation")
        if isinstance(data, str | os.PathLike):
            if groups is not None and not isinstance(groups, str):
                raise InputError("With data in a file, `groups` must be the name of one of its arrays.")
            settings["data.path"] = data if str(data).startswith("builtin:") else self.plain(Path(data))
            return settings | ({"data.groups": groups} if groups else {})
        if is_frame(data) or (isinstance(data, tuple) and len(data) == 2 and is_frame(data[0])):
            return self._table(data, groups)
        arrays: dict[str, Any] = {}
        if isinstance(data, Mapping):
            arrays = dict(data)
        elif isinstance(data, tuple) and len(data) == 2:
            arrays = {**inputs_by_name(data[0]), "y": data[1]}
            settings |= {"data.inputs": list(arrays)[:-1], "data.targets": "y"}
        elif hasattr(data, "shape") or not (hasattr(data, "__getitem__") or callable(data)):
            raise InputError("`data` must be a pair (x, y), a mapping of arrays, a DataFrame, a Dataset or a path.")
        else:
            settings |= {"data.dataset": self.add(data, "dataset"), "data.path": None}
        if groups is not None:
            arrays |= {} if isinstance(groups, str) else {"groups": groups}
            settings["data.groups"] = groups if isinstance(groups, str) else "groups"
        if arrays:
            settings["data.path"] = self.add({name: _kept(array) for name, array in arrays.items()}, "arrays")
        return settings

    def _test_rows(self, data: Any) -> str:
        """Name rows that come as `data` does, or as their inputs alone."""
        is_whole = is_frame(data) or isinstance(data, tuple | Mapping)
        name: str = self.arrays(data if is_whole else inputs_by_name(data))["data.path"]
        self.named["<test rows>"] = self.named.pop(name)
        return "<test rows>"

    def _table(self, data: Any, groups: Any) -> dict[str, Any]:
        """Join a DataFrame, any targets and any groups by position, as scikit-learn does."""
        frame, settings = (data[0] if isinstance(data, tuple) else data).rename(columns=str), {}
        added: dict[str, Any] = {}
        if isinstance(data, tuple):
            added = _target_columns(data[1])
            settings["data.targets"] = list(added) if len(added) > 1 else next(iter(added))
        if groups is not None:
            settings["data.groups"] = groups if isinstance(groups, str) else "groups"
            added |= {} if isinstance(groups, str) else {"groups": as_array(groups)}
        for name, values in added.items():
            if name in frame.columns:
                raise InputError(f'The DataFrame has a column "{name}" already. Drop it, or name it in the config.')
            if len(values) != len(frame):
                raise InputError(f'"{name}" has {len(values):,} rows, but the DataFrame has {len(frame):,}.')
        return settings | {"data.path": self.add(frame.assign(**added), "table")}


def config_file(config: PathLike | Mapping[str, Any] | None, objects: Objects, *, built_in: bool) -> ConfigFile:
    if isinstance(config, str | os.PathLike):
        return read_config(Path(config))
    if config is None and built_in:
        return read_config(None)
    if not isinstance(config, Mapping | None):
        raise InputError("`config` must be a path or a dict. Give a model as model=, and data as data=.")
    document = objects.plain(config or {})
    return ConfigFile("experiment", Path.cwd(), yaml_text.dump(document), document)


def inputs_by_name(inputs: Any) -> dict[str, Any]:
    """Name one array "x", and a tuple of them "x1", "x2", …"""
    return {f"x{at}": array for at, array in enumerate(inputs, 1)} if isinstance(inputs, tuple) else {"x": inputs}


def is_frame(value: object) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def new_rows(data: Any) -> Any:
    """Return the data of `predict` or `test` as a path, a mapping or tuple of arrays, a DataFrame or a Dataset."""
    _refuse_loaders(data)
    if data is None or isinstance(data, str | os.PathLike):
        return data and Path(data)
    if isinstance(data, Mapping):
        return {name: as_array(array) for name, array in data.items()}
    if isinstance(data, tuple):
        return tuple(item if is_frame(item) else as_array(item) for item in data)
    return (as_array(data),) if not is_frame(data) and (isinstance(data, list) or hasattr(data, "shape")) else data


def as_array(values: Any) -> np.ndarray:
    """Return an array; a list of rows that differ in length becomes an array of arrays."""
    try:
        values = dense(values)
        if isinstance(values, list) and values and all(hasattr(row, "shape") or type(row) is list for row in values):
            rows = [np.asarray(row) for row in values]
            if len({row.shape for row in rows}) > 1:
                return np.fromiter(rows, dtype=object, count=len(rows))
        return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The data cannot be made an array: {error}. Pad its rows, or use a Dataset.") from None


def _kept(values: Any) -> Any:
    """A tensor or a sparse matrix stays one, for a `fit`."""
    array = as_array(values)
    if hasattr(values, "tocsr"):
        return values.tocsr()
    return sys.modules["torch"].from_numpy(array) if hasattr(values, "detach") else array


def _is_torchs(value: object, kind: str) -> bool:
    return "torch" in sys.modules and isinstance(value, getattr(sys.modules["torch"].utils.data, kind))


def _refuse_loaders(data: object) -> None:
    if any(_is_torchs(one, "DataLoader") for one in (data if isinstance(data, tuple) else [data])):
        raise loader_refusal()


def _target_columns(targets: Any) -> dict[str, Any]:
    if is_frame(targets):
        return {str(name): column.to_numpy() for name, column in targets.items()}
    array, name = as_array(targets), getattr(targets, "name", None)
    if array.ndim == 1:
        return {"y" if name is None else str(name): array}
    return {f"y{at}": column for at, column in enumerate(array.reshape(len(array), -1).T, 1)}


def _import_path(value: object) -> str | None:
    """Name what can be imported by name, so that the run folder can find it again."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    loaded = sys.modules.get(module or "")
    importable = module != "__main__" and getattr(loaded, "__file__", None) and getattr(loaded, name, None) is value
    return f"{module}:{name}" if importable else None
