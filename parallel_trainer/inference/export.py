"""`export`: each fold's model and preprocessing, and a loader that does without this package.

The folder carries a copy of `runtime`, which predicts, and of the packages that read files and hold the public layers.
"""

import hashlib
from pathlib import Path
from typing import Any

from parallel_trainer.config.built_in import OF_THE_LOSS
from parallel_trainer.config.effects import Effect, fields_with
from parallel_trainer.config.sections import Part, is_object
from parallel_trainer.config.sequences import Sequences
from parallel_trainer.data.loading import with_conventions
from parallel_trainer.inference.export_formats import write_onnx, write_pretrained
from parallel_trainer.inference.export_proof import PACKAGE, prove
from parallel_trainer.inference.saved_models import SavedModels, targets_as
from parallel_trainer.inference.threshold import threshold_of
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.interface.requests import ExportFormat, ModelRequest
from parallel_trainer.models.built_in import source_code
from parallel_trainer.runtime.info import stored_info
from parallel_trainer.storage.files.atomic import read_json, write_bytes, write_json, write_text, writing_folder
from parallel_trainer.storage.files.tensors import read_weights, write_tensors
from parallel_trainer.storage.run.code import code_files
from parallel_trainer.storage.run.placement import check_output
from parallel_trainer.storage.run.reads import files_read
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.types.shards import Subset

CARRIED = ("support", "runtime", "config", "data", "models")
"""The packages that an export holds, each whole. import-linter checks that it needs no other."""

_ROOT = Path(__file__).parents[1]
_PUBLIC_NAMES = f"from {PACKAGE}.models.corrective import *\nfrom {PACKAGE}.runtime.info import ModelInfo\n"
_NOT_FOR_READING = {"path", "dataset", "collate", "transform", "cache"}


def export_models(
    request: ModelRequest, output: Path, format_: ExportFormat, goal: str | float | None, emit: Emit
) -> Path:
    saved = SavedModels(request, emit)
    check_output(output, lambda path: False)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} is not an empty folder. Choose another --output.")
    if output.resolve() == Path.cwd():
        raise InputError("An export takes the place of its folder, which cannot be this one. Name one within it.")
    with writing_folder(output) as folder:
        _export(saved, folder, format_, goal, emit)
    return output


def _export(saved: SavedModels, output: Path, format_: ExportFormat, goal: str | float | None, emit: Emit) -> None:
    entries = {"threshold": threshold_of(saved, goal, emit)} | _WRITERS[format_](saved, output)
    for model in saved.models:
        write_bytes(output / f"fold-{model.fold}" / "preprocessing.json", model.folder.preprocessing.read_bytes())
    write_json(output / "export.json", _manifest(saved) | _export_code(saved, output, format_) | entries)
    _write_runtime(output)
    parts = {"model": saved.config.model if format_ == "torch" else None, "collate": saved.config.data.collate}
    if objects := [name for name, part in parts.items() if part and is_object(part.name)]:
        saved.warn(
            f"The run was given its {' and its '.join(objects)} as a Python object, so the export lacks that code and "
            f"is unproven. Pass {' and '.join(f'{name}=' for name in objects)} to load.py's functions."
        )
    elif proof := prove(saved, output, format_):
        emit(Notice(proof))


def _write_weights(saved: SavedModels, output: Path) -> dict[str, Any]:
    for model in saved.models:
        path = output / f"fold-{model.fold}" / model.weights.name
        write_tensors(path, {k: v for k, v in read_weights(model.weights).items() if not k.startswith(OF_THE_LOSS)})
    return {}


# Each writes the folds' models, and returns its entries of export.json.
_WRITERS = {"torch": _write_weights, "onnx": write_onnx, "huggingface": write_pretrained}


def _manifest(saved: SavedModels) -> dict[str, Any]:
    config = with_conventions(saved.config, saved.preprocessing.conventions)
    return {
        "experiment": saved.run.record["experiment"],
        "trial": saved.number,
        "folds": [model.fold.label for model in saved.models],
        "fingerprints": [model.result.fingerprint for model in saved.models],
        "output": config.model.output,
        "returns": config.model.returns,
        "class_axis": config.model.class_axis,
        "channels_last": bool(config.train.channels_last),
        "targets_as": targets_as(config),
        "seed": config.seed,
        "epochs": {str(model.fold): model.epoch for model in saved.models},
        "subset": Subset.UNLABELLED.value,
        "shard_size": config.evaluation.shard_size,
        "data": config.data.model_dump(mode="json", exclude=_NOT_FOR_READING, exclude_defaults=True),
        "sequences": config.sequences
        and config.sequences.model_dump(
            mode="json", exclude=fields_with(Sequences, Effect.LOCATION), exclude_defaults=True
        ),
    }


def _export_code(saved: SavedModels, output: Path, format_: ExportFormat) -> dict[str, Any]:
    """Write the model and the collate function into `code`, and return their import paths and arguments."""
    model, collate = saved.config.model, saved.config.data.collate
    parts = [collate] if format_ == "onnx" else [model, collate]
    is_needed = any(part and not part.is_built_in and not is_object(part.name) for part in parts)
    files = {name: (saved.run.code / name).read_bytes() for name in code_files(saved.run)} if is_needed else {}
    for name, content in (_files_beside_the_code(saved) | files if is_needed else {}).items():
        write_bytes(output / "code" / name, content)
    if model.is_built_in and format_ == "torch":
        write_text(output / "code" / "exported_model.py", _built_in_as_code(saved))
    return {
        **({"factory": "exported_model:build", "args": {}} if model.is_built_in else _reference(saved, model)),
        "collate": collate and _reference(saved, collate),
        "stands_in_for": PACKAGE if any(PACKAGE.encode() in content for content in files.values()) else None,
    }


def _files_beside_the_code(saved: SavedModels) -> dict[str, bytes]:
    """Return what the code reads from its own folders, by their names in `code`. A hidden file may hold a password."""
    roots = {Path(entry["from"]).parent: Path(name).parent for name, entry in code_files(saved.run).items()}
    places = [
        (path, root, path.relative_to(home))
        for path in files_read(saved.run, saved.loader.folder)
        for home, root in roots.items()
        if path.is_relative_to(home)
    ]
    return {
        str(root / name): path.read_bytes()
        for path, root, name in places
        if path.is_file() and not any(part.startswith(".") for part in name.parts)
    }


def _built_in_as_code(saved: SavedModels) -> str:
    model, first = saved.config.model, saved.models[0]
    info = stored_info(read_json(first.folder.preprocessing), first.fold.label)
    return source_code(saved.loader.find(model, "model")(info, **model.args))


def _reference(saved: SavedModels, part: Part) -> dict[str, Any]:
    if is_object(part.name):
        return {"factory": None, "args": {}}
    location, _, attribute = part.name.rpartition(":")
    for name, entry in saved.run.record["code"].items():
        if location in entry["named"]:
            location = name.removesuffix(".py")
    return {"factory": f"{location}:{attribute}", "args": part.args}


def _write_runtime(output: Path) -> None:
    """The copy is named after its content, so it clashes with neither an installed trainer nor another export."""
    files = sorted(path for package in CARRIED for path in (_ROOT / package).rglob("*.py"))
    sources = {path.relative_to(_ROOT): path.read_text("utf-8") for path in files} | {
        Path("__init__.py"): _PUBLIC_NAMES
    }
    name = f"{PACKAGE}_{hashlib.sha256(repr(sources).encode()).hexdigest()[:8]}"
    places = {output / "runtime" / name / path: text for path, text in sources.items()}
    places[output / "load.py"] = (_ROOT / "inference" / "export_load.py").read_text("utf-8")
    for place, text in places.items():
        write_text(place, text.replace(f"from {PACKAGE}", f"from {name}"))
