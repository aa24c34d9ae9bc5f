"""`export`: each fold's model and preprocessing, and a loader that does without this package.

The folder carries a copy of `runtime`, which predicts, and of the packages that read files and hold the public layers.
"""

import hashlib
from pathlib import Path
from typing import Any

from parallel_trainer import exact
from parallel_trainer.config.built_in import OF_THE_LOSS
from parallel_trainer.config.effects import Effect, fields_with
from parallel_trainer.config.sections import Part, is_object
from parallel_trainer.config.sequences import Sequences
from parallel_trainer.data.loading import with_conventions
from parallel_trainer.inference.adjusting import adjustments_of, sentences_on
from parallel_trainer.inference.export_formats import write_onnx, write_pretrained
from parallel_trainer.inference.export_proof import PACKAGE, prove
from parallel_trainer.inference.export_readme import readme, requirements
from parallel_trainer.inference.saved_models import SavedModel, SavedModels, SavedRun, targets_as
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.interface.requests import Adjusting, ExportFormat, ModelRequest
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
_NOT_FOR_READING = {"path", "dataset", "collate", "transform", "cache", "permute_targets"}


def export_models(request: ModelRequest, output: Path, format_: ExportFormat, adjusting: Adjusting, emit: Emit) -> Path:
    saved = SavedRun(request, emit)
    check_output(output, lambda path: False)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} is not an empty folder. Choose another --output.")
    if output.resolve() == Path.cwd():
        raise InputError("An export takes the place of its folder, which cannot be this one. Name one within it.")
    with writing_folder(output) as folder:
        _export(saved, folder, format_, adjusting, emit)
    return output


def _export(saved: SavedRun, output: Path, format_: ExportFormat, adjusting: Adjusting, emit: Emit) -> None:
    """Several trials each have a folder, and an entry in export.json's `trials`."""
    adjustments, first = adjustments_of(saved, adjusting, emit), saved.trials[0]
    exact.switch(False)  # an export computes as plain PyTorch does
    built_in: dict[str, str] = {}
    manifests = [
        _export_trial(own, output, f"trial-{own.number}" if len(saved.trials) > 1 else "", format_, built_in)
        for own in saved.trials
    ]
    write_json(
        output / "export.json", (manifests[0] if len(manifests) == 1 else {"trials": manifests}) | dict(adjustments)
    )
    _write_runtime(output)
    sentences = sentences_on(adjustments, adjusting, first.config, first.preprocessing.targets.classes or ())
    write_text(output / "README.md", readme(saved, sentences))
    write_text(output / "requirements.txt", requirements(saved, format_))
    configs = [own.config for own in saved.trials]
    if any(config.evaluation.augment and is_object(config.evaluation.augment.name) for config in configs):
        raise InputError("evaluation.augment was a Python object, which an export cannot hold. Put it in a module.")
    parts: dict[str, list[Part | None]] = {
        "model": [c.model for c in configs if format_ == "torch"],
        "collate": [c.data.collate for c in configs],
    }
    if objects := [name for name, own in parts.items() if any(part and is_object(part.name) for part in own)]:
        saved.warn(
            f"The run was given its {' and its '.join(objects)} as a Python object, so the export lacks that code and "
            f"is unproven. Pass {' and '.join(f'{name}=' for name in objects)} to load.py's functions."
        )
    elif proof := prove(saved, output, format_, adjustments):
        emit(Notice(proof))


def _export_trial(
    saved: SavedModels, output: Path, folder: str, format_: ExportFormat, built_in: dict[str, str]
) -> dict[str, Any]:
    """Return its manifest. `built_in` has the module of each built-in model's code that is written so far."""
    entries = {"folder": folder, "weight": saved.weight} | _WRITERS[format_](saved, output / folder)
    for model in saved.models:
        for path in filter(Path.exists, (model.folder.preprocessing, model.folder.transformer)):
            write_bytes(output / folder / model.fold.folder_name / path.name, path.read_bytes())
    return _manifest(saved) | _export_code(saved, output, format_, built_in) | entries


def _name(model: SavedModel) -> str:
    return model.fold.folder_name.removeprefix("fold-")


def _write_weights(saved: SavedModels, output: Path) -> dict[str, Any]:
    for model in saved.models:
        path = output / model.fold.folder_name / model.weights.name
        write_tensors(path, {k: v for k, v in read_weights(model.weights).items() if not k.startswith(OF_THE_LOSS)})
    return {}


# Each writes the folds' models, and returns its entries of export.json.
_WRITERS = {"torch": _write_weights, "onnx": write_onnx, "huggingface": write_pretrained}


def _manifest(saved: SavedModels) -> dict[str, Any]:
    config = with_conventions(saved.config, saved.preprocessing.conventions)
    return {
        "experiment": saved.run.record["experiment"],
        "trial": saved.number,
        "folds": saved.folds,
        "members": config.split.bag,
        "fingerprints": [model.result.fingerprint for model in saved.models],
        "output": config.model.output,
        "returns": config.model.returns,
        "class_axis": config.model.class_axis,
        "channels_last": bool(config.train.channels_last),
        "targets_as": targets_as(config),
        "seed": config.seed,
        "epochs": {_name(model): model.epoch for model in saved.models},
        "subset": Subset.UNLABELLED.value,
        "shard_size": config.evaluation.shard_size,
        "data": config.data.model_dump(mode="json", exclude=_NOT_FOR_READING, exclude_defaults=True),
        "sequences": config.sequences
        and config.sequences.model_dump(
            mode="json", exclude=fields_with(Sequences, Effect.LOCATION), exclude_defaults=True
        ),
    }


def _export_code(saved: SavedModels, output: Path, format_: ExportFormat, built_in: dict[str, str]) -> dict[str, Any]:
    """Write what predicting calls into `code`, and return the parts' import paths and arguments."""
    config, model = saved.config, saved.config.model
    collate, augment = config.data.collate, config.evaluation.augment
    parts = [None if format_ == "onnx" else model, collate, augment]
    is_needed = config.data.preprocess or any(part and not (part.is_built_in or is_object(part.name)) for part in parts)
    files = {name: (saved.run.code / name).read_bytes() for name in code_files(saved.run)} if is_needed else {}
    for name, content in (_files_beside_the_code(saved) | files if is_needed else {}).items():
        write_bytes(output / "code" / name, content)
    modules = {}
    for own in saved.models if model.is_built_in and format_ == "torch" else ():  # whose widths may differ
        code = _built_in_as_code(saved, own)
        if code not in built_in:
            built_in[code] = f"exported_model_{len(built_in) + 1}" if built_in else "exported_model"
            write_text(output / "code" / f"{built_in[code]}.py", code)
        modules[_name(own)] = built_in[code]
    return {
        **({"built_in": modules} if model.is_built_in else _reference(saved, model)),
        "collate": collate and _reference(saved, collate),
        "augment": augment and _reference(saved, augment) | {"times": augment.times},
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


def _built_in_as_code(saved: SavedModels, own: SavedModel) -> str:
    model, info = saved.config.model, stored_info(read_json(own.folder.preprocessing), own.fold.label)
    return source_code(saved.loader.find(model, "model")(info, **model.args))


def _reference(saved: SavedModels, part: Part) -> dict[str, Any]:
    if is_object(part.name):
        return {"factory": None, "args": {}}
    if part.is_built_in:  # relative to the export's copy of this package
        return {"factory": part.built_in[part.name].removeprefix(PACKAGE), "args": part.args}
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
