"""Models exported by parallel-trainer. README.md says what they predict, and requirements.txt what they need.

    python load.py new.csv --output predictions.csv

    from load import load, predict, predict_all
    labels, probabilities = predict(x)          # raw rows, as in the training file; the mean of all folds
    labels, probabilities = predict(table)      # for a table: a DataFrame, or a dict of columns
    labels, probabilities = predict(dataset)    # for a run on a Dataset: another, or a list of its items
    labels, probabilities = predict(video)      # for sequences: one video's frames, as (time, …); images in RGB
    labels, probabilities = predict("new.csv")  # any file that `predict` reads; needs the packages that it names
    found = predict_all(x)                      # by name, and with any intervals or sets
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

from parallel_trainer.runtime.exported import Export  # noqa: E402
from parallel_trainer.support.errors import InputError  # noqa: E402


def _readers() -> Any:
    try:
        from parallel_trainer.data import export_files
    except ModuleNotFoundError as error:
        raise InputError(
            f"Reading a file needs {error.name}. Install the export's requirements.txt, or give the rows as arrays."
        ) from None
    return export_files


_EXPORT = Export(HERE, lambda location, manifest: _readers().read_file(location, manifest))


def load(
    fold: int | str, model: nn.Module | None = None, trial: int | None = None, member: int = 1
) -> tuple[nn.Module, dict[str, Any]]:
    """Return a fold's model in evaluation mode, and its preprocessing. `model` is an instance to load into.

    Where the export is the mean of several trials, `trial` picks one; and `member`, where a fold is a bag.
    """
    own = _EXPORT.trial(trial)
    preprocessing = own.preprocessing(name := own.name(fold, member))
    return own.load(name, model, preprocessing), preprocessing


def prepare(arrays: Sequence[Any], preprocessing: dict[str, Any]) -> list[Any] | dict[str, Any]:
    """Turn what `predict` takes into the model's arguments: a list, or a dict of keywords."""
    return _EXPORT.trial(preprocessing.get("trial")).prepare(arrays, preprocessing)


def predict(*arrays: Any, model: nn.Module | None = None, collate: Callable[..., Any] | None = None) -> tuple[Any, Any]:
    """Return labels and mean probabilities or, for regression, mean values and None.

    `model` and `collate` are needed only where the run was given them as Python objects.
    """
    found = predict_all(*arrays, model=model, collate=collate)
    return found["predictions"], found.get("probabilities")


def predict_all(
    *arrays: Any, model: nn.Module | None = None, collate: Callable[..., Any] | None = None
) -> dict[str, Any]:
    """Return `predictions`, and any `probabilities`, `classes`, `low` and `high`, or `sets` of classes."""
    return _EXPORT.predict(arrays, model, collate)[0]


if __name__ == "__main__":
    from parallel_trainer.runtime.command import main

    sys.exit(main(_EXPORT, lambda *arguments: _readers().read_ids(*arguments)))
