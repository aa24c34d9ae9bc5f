"""Runs an export on sample rows, in a new interpreter that cannot import this package, beside `predict`."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.loading import load_source
from parallel_trainer.data.sequences.source import SequenceSource
from parallel_trainer.data.source import Source
from parallel_trainer.experiment.experiment import source_key
from parallel_trainer.inference.predict import predict_sources
from parallel_trainer.inference.saved_models import SavedModels, SavedRun
from parallel_trainer.interface.requests import ExportFormat
from parallel_trainer.runtime.adjustments import Adjustments
from parallel_trainer.runtime.preprocessing import Categories, Encoding, Scaling
from parallel_trainer.support.errors import InputError, TrainerError
from parallel_trainer.support.nested import leaves
from parallel_trainer.training.fold.preprocess import given_inputs

PACKAGE = __name__.partition(".")[0]

_ROWS = 16
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "bfloat16": 5e-2}
_CAUSES = {
    "torch": "Look for state outside the model's state_dict(), and for code that depends on its surroundings.",
    "onnx": "The graph holds one way through the model: look for random draws, and for Python that reads a shape.",
    "huggingface": "An adapter leaves out its base, so look for layers that the base's checkpoint lacks, such as "
    "a pooler, or that training changed. List them in PEFT's modules_to_save, or leave --format out.",
}
_SCRIPT = f"""
import pickle, runpy, sys
from pathlib import Path
sys.modules["{PACKAGE}"] = None
export, exchange = map(Path, sys.argv[1:])
exported = runpy.run_path(str(export / "load.py"))
fold, arguments = pickle.loads(exchange.read_bytes())
exported["load"](fold)  # first, as the rows may be of the user's classes
exchange.write_bytes(pickle.dumps(exported["predict"](*pickle.loads(arguments))))
"""


class Sample(NamedTuple):
    arguments: list[Any]  # for the export
    source: Source  # the same rows, for `predict`
    rows: np.ndarray
    kind: str = "training"


def prove(saved: SavedRun, output: Path, format_: ExportFormat, adjustments: Adjustments) -> str | None:
    """Return a sentence on the proof, or None after a warning that there is none. Raises if the two disagree."""
    try:
        first = saved.trials[0]
        alike = {source_key(own.config): own for own in reversed(saved.trials)}
        samples = {key: sample_rows(own) for key, own in alike.items()}
        sample = samples[source_key(first.config)]
        if len(samples) > 1 and sample.kind == "random":
            raise InputError("The training data is not at hand.")
        arguments = pickle.dumps(sample.arguments)
    except (InputError, pickle.PicklingError, TypeError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        saved.warn(f"The export is unproven, for want of sample rows. Compare it with predict yourself. {reason}")
        return None
    sources = [samples[source_key(own.config)].source for own in saved.trials]
    expected = predict_sources(saved, sources, sample.rows, adjustments)
    predictions, probabilities = _run(output, first.models[0].fold.label, arguments)
    ours = dict(leaves(expected.get("probabilities", expected["predictions"])))
    theirs = dict(leaves(predictions if probabilities is None else probabilities))
    for name, values in ours.items():
        found = theirs.get(name, np.zeros(0))[: len(values)]
        tolerance = _TOLERANCES[first.config.train.precision] * np.abs(values[np.isfinite(values)]).max(initial=1)
        if found.shape != values.shape or not np.allclose(found, values, rtol=0, atol=tolerance, equal_nan=True):
            distance = np.abs(found - values).max() if found.shape == values.shape else np.inf
            raise TrainerError(
                f"{output} is not the model that was trained: on {len(sample.rows)} {sample.kind} rows it differs from "
                f"predict by {distance:.3g}. {_CAUSES[format_]} Do not use the folder."
            )
    return f"Without this package, the export agrees with predict on {len(sample.rows)} {sample.kind} rows."


def _run(output: Path, fold: int | str, arguments: bytes) -> Any:
    with tempfile.TemporaryDirectory("-export") as scratch:
        exchange = Path(scratch, "rows")
        exchange.write_bytes(pickle.dumps((fold, arguments)))
        command = [sys.executable, "-B", "-P", "-c", _SCRIPT, str(output.absolute()), str(exchange)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        if done.returncode:
            ending = "\n".join(done.stderr.splitlines()[-6:])
            raise TrainerError(
                f"{output} was written, but does not run on its own:\n{ending}\nCopy any file that the code reads "
                f"into {output / 'code'}, or fix the code and train again."
            )
        return pickle.loads(exchange.read_bytes())


def sample_rows(saved: SavedModels) -> Sample:
    try:
        source = load_source(saved.config, saved.loader)
    except InputError:
        if not saved.config.data.input_types or saved.config.data.images.size:
            raise
        return _made_up(saved)
    rows = np.unique(np.linspace(0, source.description.rows - 1, _ROWS).astype(np.int64))
    if isinstance(source, SequenceSource):
        return _first_frames(saved, source)
    if saved.config.data.preprocess:
        given = given_inputs(source, rows)
        return Sample(
            [{name: own.to_numpy() for name, own in given.items()} if hasattr(given, "iloc") else given], source, rows
        )
    if isinstance(source, ArraySource):
        arrays: list[Any] = [
            entry.values[rows]
            if entry.categories is None
            else _columns(entry.names, entry.categories, entry.values[rows])
            for entry in source.inputs
        ]
        if all(isinstance(own, dict) for own in arrays):
            arrays = [{name: column for own in arrays for name, column in own.items()}]
        return Sample(arrays, source, rows)
    items, data = source.fetch(rows, False, 0), saved.config.data
    items = items if data.target_names or data.collate else [inputs for inputs, _ in items]
    return Sample([items], saved.other_rows(items, labelled=False), np.arange(len(items)))


def _columns(names: list[str], categories: Categories, matrix: np.ndarray) -> dict[str, np.ndarray]:
    return {
        name: np.array([*categories[name], ""], object)[cells.astype(int)] if name in categories else cells
        for name, cells in zip(names, matrix.T, strict=True)
    }


def _first_frames(saved: SavedModels, source: SequenceSource) -> Sample:
    own, length = saved.config.sequences, int(source.frames.starts[1])
    assert own is not None
    video = source.frames.take(np.arange(min(length, _ROWS + own.length * abs(own.step))))
    rows = np.arange(len(video) if saved.config.is_streaming else min(length, _ROWS))
    return Sample([(video[:, ::-1] if own.colours == "bgr" else video).repeat(own.every, axis=0)], source, rows)


def _made_up(saved: SavedModels) -> Sample:
    """Draw rows like the training data's, which is not at hand. Whole numbers are 1: a valid index, or length."""
    generator, known, named = np.random.default_rng(0), saved.preprocessing, {}
    inputs = zip(saved.config.data.input_types.items(), known.scalings, known.input_shapes, strict=False)
    for (name, kind), scaling, shape in inputs:
        if isinstance(scaling, Encoding):
            fills = iter(scaling.fill)
            for column in scaling.columns:
                labels = scaling.categories.get(column)
                noise = generator.normal(size=_ROWS) if kind == "float" else np.zeros(_ROWS)
                named[column] = generator.choice(labels, _ROWS) if labels else next(fills) + noise
        elif kind == "float":
            values = generator.normal(size=(_ROWS, *shape))
            named[name] = values * scaling.std + scaling.mean if isinstance(scaling, Scaling) else values
        else:
            named[name] = np.ones((_ROWS, *shape), np.int64)
    return Sample([named], saved.other_rows(named, labelled=False), np.arange(_ROWS), "random")
