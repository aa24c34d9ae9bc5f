"""The fitted `data.preprocess` of each fold, kept while a run trains so that all its trials and processes share it."""

import shutil
from collections.abc import Callable

import numpy as np

from parallel_trainer.runtime.transformer import Transformer
from parallel_trainer.storage.files.arrays import read_arrays, write_arrays
from parallel_trainer.storage.files.atomic import storing
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.locks import file_lock, is_locked
from parallel_trainer.training.fold.preprocess import Fitted

_FOLDER = ".preprocess"


def fitted_once(run: RunFolder, key: str, fit: Callable[[], Fitted]) -> Fitted:
    path = run.path / _FOLDER / f"{key}.h5"
    with storing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        held = file_lock(path.with_suffix(".lock")).acquire()
    with held:
        if path.exists():
            stored = read_arrays(path)
            return Fitted(Transformer(stored["transformer"].tobytes()), stored["values"])
        fitted = fit()
        write_arrays(
            path, {"transformer": np.frombuffer(fitted.transformer.content, np.uint8), "values": fitted.values}
        )
    return fitted


def forget_transformers(run: RunFolder) -> None:
    """A finished fold has its own in its folder."""
    if (run.path / _FOLDER).exists() and not is_locked(run.in_use_file):
        shutil.rmtree(run.path / _FOLDER, ignore_errors=True)
