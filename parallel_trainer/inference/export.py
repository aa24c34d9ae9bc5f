"""`export`: weights, preprocessing and a short loader that need only PyTorch, NumPy and safetensors."""

from pathlib import Path
from typing import Any

from parallel_trainer.config.sections import is_object
from parallel_trainer.errors import InputError
from parallel_trainer.inference.saved_models import SavedModels
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.interface.requests import ModelRequest
from parallel_trainer.models.info import ModelInfo
from parallel_trainer.models.source_code import source_code
from parallel_trainer.runs.atomic import write_bytes, write_json, write_text

_LOAD_PY = Path(__file__).with_name("templates") / "load.py.txt"


def export_models(request: ModelRequest, output: Path, emit: Emit) -> Path:
    saved = SavedModels(request, emit)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} is not an empty folder. Choose another --output.")
    for model in saved.models:
        folder = saved.run.fold(saved.number, model.fold)
        for path in (folder.weights, folder.preprocessing):
            write_bytes(output / folder.path.name / path.name, path.read_bytes())
    manifest = {
        "experiment": saved.run.record["experiment"],
        "trial": saved.number,
        "folds": [model.fold.label for model in saved.models],
        "fingerprints": [model.result.fingerprint for model in saved.models],
        "output": saved.config.model.output,
        "targets_as": saved.config.loss.args.get("targets_as") if saved.config.loss else None,
        **_export_code(saved, output, emit),
    }
    write_json(output / "export.json", manifest)
    write_text(output / "load.py", _LOAD_PY.read_text())
    return output


def _export_code(saved: SavedModels, output: Path, emit: Emit) -> dict[str, Any]:
    """Write what builds the model into `code`, and return its import path and arguments."""
    part, known, record = saved.config.model, saved.preprocessing, saved.run.record
    if part.is_built_in:
        targets, channels = known.targets, saved.config.data.channels or "first"
        steps = saved.config.sequences is not None and not saved.config.sequences.per_step
        info = ModelInfo(
            known.input_shapes, channels, targets.shape, targets.task, targets.classes, targets.outputs, "all", steps
        )
        write_text(
            output / "code" / "exported_model.py", source_code(saved.loader.find(part, "model")(info, **part.args))
        )
        return {"factory": "exported_model:build", "args": {}}
    if is_object(part.name):
        emit(Notice("The model was a Python object, so pass an instance of it to load.py's functions."))
        return {"factory": None, "args": {}}
    location, _, attribute = part.name.rpartition(":")
    for name, entry in record["code"].items():
        write_bytes(output / "code" / name, (saved.run.code / name).read_bytes())
        if location in entry["named"]:
            location = name.removesuffix(".py")
    return {"factory": f"{location}:{attribute}", "args": part.args}
