"""Rebuilds the trials of a run folder from its record, for `test`, `predict`, `export` and `replay`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from parallel_trainer import exact
from parallel_trainer.config.data import TableFormat
from parallel_trainer.config.effects import Effect, fields_with
from parallel_trainer.config.loading import CheckedConfig, ConfigFile, explain
from parallel_trainer.config.schema import Config
from parallel_trainer.config.sections import Part, is_object
from parallel_trainer.config.sequences import Sequences
from parallel_trainer.config.trials import Sweep
from parallel_trainer.data.loading import load_source
from parallel_trainer.data.source import Source
from parallel_trainer.experiment.experiment import DATASETS, Experiment, load_test_source, source_key
from parallel_trainer.experiment.warm_start import WarmWeights
from parallel_trainer.interface.events import Emit, Notice
from parallel_trainer.interface.requests import ModelRequest
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.parts.object_digest import object_digest
from parallel_trainer.storage.files.tensors import read_tensors
from parallel_trainer.storage.run.code import code_files
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.storage.run.provenance import changed_packages, is_portable
from parallel_trainer.storage.run.reads import changed_reads
from parallel_trainer.support import user_code
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import leaves
from parallel_trainer.support.text import listing
from parallel_trainer.support.user_code import user_file
from parallel_trainer.training.fold.trial import Trial, load_trial

_SEQUENCE_PATHS = [f"sequences.{key}" for key in fields_with(Sequences, Effect.LOCATION)]


class RecordedRun:
    """With `copies_only`, the code in the folder is run even where the user's own files are unchanged."""

    def __init__(self, request: ModelRequest, emit: Emit, *, copies_only: bool = False) -> None:
        torch.set_num_threads(1)
        self.folder = RunFolder.open(request.run)
        exact.switch(is_portable(self.folder.record["platform"]) and request.gpus is None)
        self.is_trusted = request.runs_foreign_code or _was_trained_here(self.folder)
        if self.is_trusted:
            self.loader = _loader(self.folder, request, emit, copies_only=copies_only)
        else:
            given = [own for _, own in leaves(dict(request.overrides)) if isinstance(own, str)]
            self.loader = PartLoader(Path(self.folder.record["config_folder"]), request.objects, only=given)
        self._request, self._emit = request, emit
        self._sources: dict[str, tuple[Source, Source | None]] = {}

    def changes(self) -> str | None:
        """Say which packages and files of the user's code are no longer those that it trained with."""
        run = self.folder
        changes = [*changed_packages(run.record, run.record["imports"]), *changed_reads(run, self.loader.folder, {})]
        return (
            f"The model's code may not compute what it did in {run.path} ({'; '.join(changes)})." if changes else None
        )

    def config(self, number: int) -> Config:
        """Return a trial's config, with the request's overrides, and with nothing that writes logs."""
        safe = {} if self.is_trusted else {"data.allow_pickle": False, "data.cache": True}
        config = _with_overrides(self.folder.config(number).with_values({"logging": {}, **safe}), self._request)
        for key, part in config.parts():
            if key in self._request.overrides and key not in DATASETS and not self._is_recorded(number, key, part):
                text = (
                    f"The {key} that was given is not the one that the run trained with, so the results may not be "
                    "its own. Unless it computes the same, give the code as it was then, or train again."
                )
                self._emit(Notice(text, warning=True))
        return config

    def trial(self, number: int, config: Config, if_moved: str) -> Trial:
        """Load a trial on the data that it was trained on. `if_moved` is the fix for data that is not there."""
        return load_trial(number, config, *self.sources(number, config, if_moved), self.loader)

    def sources(self, number: int, config: Config, if_moved: str) -> tuple[Source, Source | None]:
        """Return a trial's data, and any test file's."""
        if (key := source_key(config)) not in self._sources:
            self._sources[key] = self._load_sources(config, if_moved)
        source, test_source = self._sources[key]
        data, recorded = source.description, self.folder.record["trials"][number - 1]
        if data.digest != recorded["data"] or recorded["frames"] not in (None, data.stored_digest):
            raise InputError(f"The data's values are not those that {self.folder.path} was trained on. {if_moved}")
        return source, test_source

    def experiment(self, epochs: Mapping[int, int | None], if_moved: str) -> Experiment:
        """Return these trials, ready to be trained again: each for its number of `epochs`, or else as recorded."""
        run, trials = self.folder, {}
        for number, count in epochs.items():
            config = self.config(number)
            config = config.with_values({"train.epochs": count or config.train.epochs})
            trials[number] = self.trial(number, config, if_moved)
        warm = {
            number: WarmWeights(read_tensors(run.warm_start_file(digest)))
            for number in trials
            if (digest := run.record["trials"][number - 1]["warm_start"])
        }
        points = [run.settings(number) for number in run.trial_numbers]
        file = ConfigFile(run.record["name"], self.loader.folder, "", {}, str(run.path / "config.yaml"))
        checked = CheckedConfig(file, {}, Sweep(), points, [trial.config for trial in trials.values()])
        return Experiment(checked, self.loader, trials, run.splits(), warm)

    def _is_recorded(self, number: int, key: str, part: Part) -> bool:
        record, found = self.folder.record, self.loader.find(part, key)
        if not is_object(part.name):
            module = sys.modules.get(getattr(found, "__module__", None) or "")
            copies = {(self.folder.code / name).read_bytes() for name in code_files(self.folder)}
            same_name = dict(self.folder.config(number).parts())[key].name.endswith(f":{part.name.rpartition(':')[2]}")
            return user_code.content(path) in copies if same_name and (path := user_file(module)) else same_name
        if isinstance(found, nn.Module) and object_digest(found, weights=False) in record["modules"].values():
            return True
        return object_digest(found) == record["trials"][number - 1]["objects"].get(key)

    def _load_sources(self, config: Config, if_moved: str) -> tuple[Source, Source | None]:
        try:
            source = load_source(config, self.loader)
        except InputError as error:
            raise InputError(f"{error}\n{if_moved}") from None
        try:
            return source, load_test_source(config, source, self.loader)
        except InputError as error:
            raise InputError(f"{error}\nIf the test file has moved, add --set split.test=FILE.") from None


def _with_overrides(config: Config, request: ModelRequest) -> Config:
    """Apply `--set`, which may only say where things lie now, and what they mean."""
    movable = {
        "data.path",
        "data.inputs",
        "data.targets",
        "data.groups",
        "data.weights",
        "data.id",
        "data.preload",
        "data.cache",
        "data.row_axis",
        "data.allow_pickle",
        "data.images.folder",
        *(f"data.table.{key}" for key in TableFormat.model_fields),
        "data.positive",
        "split.test",
        "split.allow_overlap",
        "model.returns",
        "model.class_axis",
        *(_SEQUENCE_PATHS if config.sequences else ()),
        *(key for key, _ in config.parts()),
    }
    settings = {}
    for key, value in request.overrides.items():
        if key not in movable:
            raise InputError(f"--set {key} would change the run. It takes only: {listing(sorted(movable), limit=40)}.")
        settings[f"{key}.name" if isinstance(value, str) and key in dict(config.parts()) else key] = value
        if key in ("data.path", "split.test", *_SEQUENCE_PATHS) and isinstance(value, str) and Path(value).exists():
            settings[key] = str(Path(value).absolute())
    try:
        changed = config.with_values(settings)
    except ValidationError as error:
        raise InputError("\n".join(message for _, message in explain(error))) from None
    if len(changed.data.input_names) != len(config.data.input_names):
        raise InputError(f"--set data.inputs must name as many as the run has: {listing(config.data.input_names)}.")
    renamed, old = dict(zip(config.data.input_names, changed.data.input_names, strict=True)), config.data
    by_name: dict[str, Any] = {"input_types": old.input_types, "categorical": old.categorical}
    update = {
        f"data.{key}": {renamed.get(name, name): value for name, value in values.items()}
        for key, values in by_name.items()
        if values and isinstance(values, dict)
    }
    return changed.with_values(update)


def _was_trained_here(run: RunFolder) -> bool:
    """Whether this is the very folder that a command made, and the files of its code are still where they were."""
    return (
        run.origin is not None
        and run.record.get("origin") == run.origin
        and all(Path(entry["from"]).is_file() for entry in code_files(run).values())
    )


def _loader(run: RunFolder, request: ModelRequest, emit: Emit, *, copies_only: bool) -> PartLoader:
    """Use the user's files where they are, as they may read files beside them; if any has changed, the copies."""
    code, folder = code_files(run), Path(run.record["config_folder"])

    def unchanged(name: str) -> bool:
        original, copy = Path(code[name]["from"]), run.code / name
        return original.is_file() and copy.is_file() and original.read_bytes() == copy.read_bytes()

    if not code or (not copies_only and all(map(unchanged, code))):
        return PartLoader(folder, request.objects)
    emit(Notice(f"Running the code recorded in {run.code}."))
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(run.code.resolve()))
    copies = {named: run.code / name for name, entry in code.items() for named in entry["named"]}
    return PartLoader(folder, request.objects, copies)
