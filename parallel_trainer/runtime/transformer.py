"""A fold's fitted `data.preprocess`: scikit-learn transformers, kept as a skops file, and the rows that they take."""

import copy
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_trainer.runtime.arrays import dense
from parallel_trainer.runtime.table import MAX_CELLS, MAX_COLUMNS, Table
from parallel_trainer.support.errors import InputError, missing_extra
from parallel_trainer.support.seeds import Purpose, seed_globals
from parallel_trainer.support.text import counted, listing

FILE, KEY = "preprocess.skops", "data.preprocess"


class Transformer(NamedTuple):
    """`content` is that of the file: a list of steps. To apply them runs the code that they name."""

    content: bytes

    @classmethod
    def of(cls, steps: list[Any]) -> "Transformer":
        return cls(skops_io().dumps(steps))

    @property
    def named_code(self) -> list[str]:
        """The classes and functions in it that skops does not know."""
        return list(skops_io().get_untrusted_types(data=self.content))

    def check(self) -> None:
        """Raise if it cannot be loaded."""
        _steps(self)

    def apply(self, values: Any) -> np.ndarray:
        """Each call starts from the steps as they were saved, so it cannot reach the next."""
        with on_one_thread():
            steps = copy.deepcopy(_steps(self))
            seed_globals(0, Purpose.PREPROCESS)
            try:
                output = functools.reduce(lambda own, step: step.transform(own), steps, values)
            except Exception as error:
                raise TransformError(_failure(error, values), KEY) from error
        return as_numbers(output, len(values))


class TransformError(InputError):
    """Its cause is what the transformer has raised."""


def _failure(error: Exception, values: Any) -> str:
    empty = [f'"{name}"' for name, own in values.items() if own.isna().any()] if hasattr(values, "iloc") else []
    fix = f"Some cells of {listing(empty)} are empty: fill them in, or give it an imputer." if empty else "Check them."
    return f"{KEY} fails on some rows, with {cause_of(error)}. {fix}"


def cause_of(error: BaseException) -> str:
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]]).rstrip(".")


@functools.lru_cache(16)
def _steps(transformer: Transformer) -> list[Any]:
    return list(skops_io().loads(transformer.content, trusted=transformer.named_code))


def skops_io() -> Any:
    """Its import takes seconds."""
    try:
        import skops.io
    except ImportError:
        raise missing_extra(KEY, "skops", KEY) from None
    return skops.io


def on_one_thread() -> Any:
    return _thread_pools().limit(limits=1)


@functools.cache
def _thread_pools() -> Any:
    import sklearn  # noqa: F401  # first, since only libraries that are loaded are found
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def as_numbers(output: Any, rows: int) -> np.ndarray:
    """Return a transformer's output as an array of floats, in which NaN is a missing value of a matrix."""
    shape = np.shape(output)
    if shape[:1] != (rows,):
        raise InputError(f"{KEY} gave the shape {shape} for {rows:,} rows. It must keep every row, in order.", KEY)
    if len(shape) == 2 and (not 0 < shape[1] <= MAX_COLUMNS or rows * shape[1] > MAX_CELLS):
        limits = f"1 to {MAX_COLUMNS:,} columns, and {MAX_CELLS:,} values"
        raise InputError(f"{KEY} gave {shape[1]:,} columns of {rows:,} rows. It may give {limits}.", KEY)
    values = np.ascontiguousarray(dense(output), np.float64)
    values = values[:, None] if values.ndim == 1 else values
    if np.isinf(values).any() or (values.ndim > 2 and np.isnan(values).any()):
        raise InputError(f"{KEY} gave values that are not finite. Look for a logarithm of 0, or a division.", KEY)
    return values


def frame_of(table: Table, names: Sequence[str], texts: Collection[str]) -> Any:
    """Return a DataFrame of floats and text, with NaN where a cell is missing: the same from any kind of file."""
    import pandas as pd

    def cells(name: str) -> Any:
        column = table.column(name, "data.inputs")
        if name in texts:
            return pd.Series(np.where(column.missing, np.nan, column.labels()), dtype=object)
        return column.numbers("data.inputs")

    return pd.DataFrame({name: cells(name) for name in names})


def unknown_labels(values: Any, entry: Mapping[str, Any]) -> Iterator[str]:
    """Yield warnings about new rows. `entry` is `before_preprocess`, of preprocessing.json."""
    for column in (own for own in entry.get("columns", ()) if "labels" in own):
        if unknown := [f'"{text}"' for text in sorted(set(values[column["name"]].dropna()) - set(column["labels"]))]:
            yield f'Column "{column["name"]}" has {counted(unknown, "unknown label")}: {listing(unknown)}.'
