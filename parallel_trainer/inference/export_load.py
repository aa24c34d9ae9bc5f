"""Models exported by parallel-trainer. They need PyTorch, NumPy and safetensors, and what their format needs.

    from load import load, predict
    labels, probabilities = predict(x)          # raw rows, as in the training file; the mean of all folds
    labels, probabilities = predict(table)      # for a table: a DataFrame, or a dict of columns
    labels, probabilities = predict(dataset)    # for a run on a Dataset: another, or a list of its items
    labels, probabilities = predict(video)      # for sequences: one video's frames, as (time, …); images in RGB
    labels, probabilities = predict("new.csv")  # any file that `predict` reads; needs the packages that it names
    model, preprocessing = load(fold=1)         # one fold's torch.nn.Module

runtime/ holds the trainer's own code for predicting, and code/ the model's. A fold-N/model.onnx takes what
`prepare` gives, and gives the model's raw outputs. A Hugging Face fold-N/ is a folder for `from_pretrained`.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE / "runtime"))

from parallel_trainer.runtime.exported import ExportedModels  # noqa: E402
from parallel_trainer.support.errors import InputError  # noqa: E402


def _read_file(location: Any, manifest: dict[str, Any]) -> list[Any]:
    try:
        from parallel_trainer.data.export_files import read_file
    except ModuleNotFoundError as error:
        raise InputError(
            "Reading a file needs charset-normalizer, filelock, h5py, pillow, pydantic, ruamel.yaml and xxhash. "
            f"Install them ({error.name} is missing), or give the rows as arrays or a DataFrame."
        ) from None
    return read_file(location, manifest)


_MODELS = ExportedModels(HERE, _read_file)


def load(fold: int | str, model: nn.Module | None = None) -> tuple[nn.Module, dict[str, Any]]:
    """Return a fold's model in evaluation mode, and its preprocessing. `model` is an instance to load into."""
    preprocessing = _MODELS.preprocessing(fold)
    return _MODELS.load(fold, model, preprocessing), preprocessing


def prepare(arrays: Sequence[Any], preprocessing: dict[str, Any]) -> list[Any] | dict[str, Any]:
    """Turn what `predict` takes into the model's arguments: a list, or a dict of keywords."""
    return _MODELS.prepare(arrays, preprocessing)


def predict(*arrays: Any, model: nn.Module | None = None, collate: Callable[..., Any] | None = None) -> tuple[Any, Any]:
    """Return labels and mean probabilities or, for regression, mean values and None.

    `model` and `collate` are needed only where the run was given them as Python objects.
    """
    return _MODELS.predict(arrays, model, collate)
