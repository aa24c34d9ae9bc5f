"""Files of named arrays that are read in one piece: MATLAB's before version 7.3, and PyTorch's."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from parallel_trainer.data.arrays import object_array
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import leaves


def read_old_matlab(path: Path) -> dict[str, np.ndarray]:
    """A struct's fields are called `struct/field`, and an axis of length 1 is dropped."""
    from scipy.io import loadmat

    try:
        variables = loadmat(path, simplify_cells=True)
    except Exception as error:  # SciPy's errors for a damaged file are of many kinds
        raise InputError(f"Cannot read the MATLAB file {path}: {error}. It may be cut off; copy it again.") from None
    found = leaves({name: value for name, value in variables.items() if not name.startswith("__")}, is_leaf=_is_list)
    return {name[1:]: _from_matlab(value) for name, value in found}


def read_torch(path: Path, input_name: str) -> dict[str, np.ndarray]:
    """A lone tensor is the input, a pair is `x` and `y`, and a dict's entries go by their keys."""
    import torch

    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        cause = "holds other objects than tensors" if isinstance(error, pickle.UnpicklingError) else "cannot be loaded"
        raise InputError(
            f'{path} is a PyTorch file that {cause}. Save plain tensors: torch.save({{"x": x, "y": y}}, path).'
        ) from None
    if isinstance(saved, torch.Tensor):
        saved = {input_name: saved}
    elif isinstance(saved, tuple | list) and len(saved) == 2:
        saved = dict(zip("xy", saved, strict=True))
    elif _is_list(saved):
        saved = dict(enumerate(saved))
    return {name[1:]: _from_torch(value) for name, value in leaves(saved, is_leaf=_is_list)}


def _is_list(value: Any) -> bool:
    """A list is one array, with an entry for each row."""
    return isinstance(value, list)


def _from_matlab(value: Any) -> np.ndarray:
    array = value.toarray() if hasattr(value, "toarray") else np.asarray(value, object if _is_list(value) else None)
    return np.char.rstrip(array) if array.dtype.kind == "U" else array  # a matrix of chars is padded with spaces


def _from_torch(value: Any) -> np.ndarray:
    if hasattr(value, "numpy"):
        return (
            (value.float() if value.is_floating_point() and value.itemsize < 4 else value).to_dense().numpy(force=True)
        )
    if not _is_list(value) or all(map(np.isscalar, value)):
        return np.asarray(value)
    rows = list(map(_from_torch, value))
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else object_array(rows)
