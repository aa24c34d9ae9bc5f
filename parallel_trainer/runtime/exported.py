"""An exported folder's models: built as training built them, and called as `predict` calls them.

Loading and predicting leave the caller's random generators as they were.
"""

import copy
import functools
import importlib
import json
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from parallel_trainer.runtime.augmenting import Augmentation
from parallel_trainer.runtime.batches import Collate, dtype_of
from parallel_trainer.runtime.calls import bound, takes
from parallel_trainer.runtime.info import stored_info
from parallel_trainer.runtime.mean import MeanPrediction
from parallel_trainer.runtime.predicting import Predictor
from parallel_trainer.runtime.preprocessing import Json, Scaling, from_entry
from parallel_trainer.runtime.rows import ReadFile, Rows, rows_of
from parallel_trainer.runtime.transformer import FILE as TRANSFORMER_FILE
from parallel_trainer.runtime.transformer import Transformer
from parallel_trainer.runtime.weights import cast, force_restarts, from_stored, restored, to_channels_last
from parallel_trainer.runtime.windows import Windowing
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import leaves
from parallel_trainer.support.seeds import Purpose, seed_globals
from parallel_trainer.support.text import listing

OUTPUT = "output"
"""The name of an ONNX graph's output, or the first part of its outputs' names."""

_OPTIONAL = {
    "images": None,
    "sequences": None,
    "target_scaling": None,
    "per_step_outputs": False,
    "before_preprocess": None,
}


class Export:
    def __init__(self, folder: Path, read_file: ReadFile) -> None:
        self._folder, self._read_file = folder, read_file

    @functools.cached_property
    def _manifest(self) -> Json:
        return dict(json.loads((self._folder / "export.json").read_bytes()))

    @functools.cached_property
    def trials(self) -> list["ExportedTrial"]:
        return [
            ExportedTrial(self._folder, own, self._read_file) for own in self._manifest.get("trials", [self._manifest])
        ]

    def trial(self, number: int | None) -> "ExportedTrial":
        for own in self.trials:
            if number in (None, own.manifest["trial"]):
                return own
        raise InputError(f"The export has the trials {listing(own.manifest['trial'] for own in self.trials)}.")

    def predict(self, given: Sequence[Any], model: nn.Module | None, collate: Collate | None) -> tuple[Json, int]:
        """Return what `adjusted` does, and the number of rows."""
        first = self.trials[0].preprocessing(self.trials[0].models[0])
        mean, read = MeanPrediction(first["task"]), dict[str, Rows]()
        with _callers_generators_kept():
            for own in self.trials:
                key = repr([own.manifest[name] for name in ("data", "sequences", "collate")])
                read[key] = rows = read.get(key) or own.rows(given, collate)
                own.add_to(mean, rows, model)
        return mean.labelled(first["classes"], first["target_shape"], self._manifest), sum(map(len, rows.shards(2**30)))


class ExportedTrial:
    def __init__(self, export: Path, manifest: Json, read_file: ReadFile) -> None:
        self._code, self._folder = export / "code", export / manifest["folder"]
        self.manifest, self._read_file = manifest, read_file
        members = range(1, (manifest["members"] or 1) + 1)
        self.models = [self.name(fold, member) for fold in manifest["folds"] for member in members]

    def name(self, fold: int | str, member: int) -> str:
        """Return what the other methods take as a `fold`: the end of its folder's name."""
        return f"{fold}-member-{member}" if self.manifest["members"] else str(fold)

    def preprocessing(self, fold: int | str) -> Json:
        """Return the content of its file, with the number of the `trial`, and any fitted `transformer`."""
        folder = self._folder / f"fold-{fold}"
        found = {
            **_OPTIONAL,
            **json.loads((folder / "preprocessing.json").read_bytes()),
            "trial": self.manifest["trial"],
        }
        if found["before_preprocess"]:
            self._use_code()
            found["transformer"] = Transformer((folder / TRANSFORMER_FILE).read_bytes())
        return found

    def load(self, fold: int | str, model: nn.Module | None, preprocessing: Json) -> nn.Module:
        folder, format_ = self._folder / f"fold-{fold}", self.manifest.get("format")
        dtype, epoch = dtype_of(preprocessing["precision"]), self.manifest["epochs"][str(fold)]
        if format_ == "onnx":
            return OnnxModel(folder / "model.onnx")
        with _callers_generators_kept(), torch.no_grad():
            if format_ == "huggingface":
                model = self._from_pretrained(folder)
                cast(model, dtype)
                return model.eval()
            weights = from_stored(load_file(folder / "weights.safetensors"))
            model = self._build(fold, preprocessing) if model is None else model
            if self.manifest["channels_last"]:
                to_channels_last(model)
            if steps := (preprocessing["sequences"] or {}).get("reinitialise_every"):
                force_restarts(model, steps)
            return restored(model, weights, dtype, epoch, functools.partial(self._seed, fold))

    def prepare(self, given: Sequence[Any], preprocessing: Json) -> list[Any] | dict[str, Any]:
        rows = rows_of(given, preprocessing, self.manifest, self._collate(None), self._read_file)
        with _callers_generators_kept():
            inputs = rows.inputs(preprocessing)(np.concatenate(rows.shards(self.manifest["shard_size"])))
        return inputs if isinstance(inputs, dict) else list(inputs) if isinstance(inputs, tuple) else [inputs]

    def rows(self, given: Sequence[Any], collate: Collate | None) -> Rows:
        first = self.preprocessing(self.models[0])
        return rows_of(given, first, self.manifest, self._collate(collate), self._read_file)

    def add_to(self, mean: MeanPrediction, rows: Rows, model: nn.Module | None) -> None:
        manifest = self.manifest
        for fold in self.models:
            own = self.preprocessing(fold)
            predictor = self._predictor(fold, self.load(fold, model, own), own)
            outputs = predictor.outputs(rows.shards(manifest["shard_size"]), rows.inputs(own))
            mean.add(outputs, manifest["returns"], manifest["class_axis"], manifest["weight"] / len(self.models))

    def _predictor(self, fold: int | str, model: nn.Module, preprocessing: Json) -> Predictor:
        manifest, sequences = self.manifest, preprocessing["sequences"]
        scaling = preprocessing["target_scaling"] and from_entry(preprocessing["target_scaling"])
        return Predictor(
            model,
            functools.partial(self._seed, fold, Purpose.EVALUATION, manifest["epochs"][str(fold)], manifest["subset"]),
            preprocessing["precision"],
            manifest["output"],
            manifest["targets_as"],
            scaling if isinstance(scaling, Scaling) else None,
            Windowing(**sequences) if sequences else None,
            len(preprocessing["target_shape"]),
            self._augmentation(preprocessing),
        )

    def _augmentation(self, preprocessing: Json) -> Augmentation | None:
        if not (part := self.manifest["augment"]):
            return None
        transform, dtype = bound(self._find(part["factory"]), part["args"]), dtype_of(preprocessing["precision"])
        return Augmentation(transform, part["times"], preprocessing["task"], preprocessing["target_shape"], dtype)

    def _build(self, fold: int | str, preprocessing: Json) -> nn.Module:
        if "built_in" in self.manifest:
            built: nn.Module = self._find(f"{self.manifest['built_in'][str(fold)]}:build")()
            return built
        if self.manifest["factory"] is None:
            raise ValueError("The model's code was not exported. Pass an instance as `model`.")
        factory, arguments = self._find(self.manifest["factory"]), dict(self.manifest["args"])
        if isinstance(factory, nn.Module):
            return copy.deepcopy(factory)
        if takes(factory, "info"):
            arguments["info"] = stored_info(preprocessing, str(fold).partition("-")[0])
        self._seed(fold, Purpose.INITIAL_WEIGHTS)  # for what is drawn at random and is in no weights file
        model: nn.Module = factory(**arguments)
        return model

    def _from_pretrained(self, folder: Path) -> nn.Module:
        """An adapter goes on top of the base that it names, which gets the saved config for the size of its head."""
        classes, arguments = self.manifest["pretrained"], [str(folder)]
        if classes["base"]:
            base = self._find(classes["base"])
            name = json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
            arguments.insert(0, base.from_pretrained(name, config=base.config_class.from_pretrained(folder / "base")))
        model: nn.Module = self._find(classes["class"]).from_pretrained(*arguments)
        return model

    def _collate(self, given: Collate | None) -> Collate | None:
        part = self.manifest["collate"]
        if given is not None or part is None:
            return given
        if part["factory"] is None:
            raise ValueError("The code of data.collate was not exported. Pass the function to predict as `collate`.")
        with _callers_generators_kept():
            return bound(self._find(part["factory"]), part["args"])

    def _find(self, reference: str) -> Any:
        module, _, name = reference.partition(":")
        self._use_code()
        seed_globals(0, Purpose.IMPORT)
        return functools.reduce(getattr, name.split("."), importlib.import_module(module, __name__.partition(".")[0]))

    def _use_code(self) -> None:
        sys.path[:] = [str(self._code), *(entry for entry in sys.path if entry != str(self._code))]
        for path in self._code.glob("*.py"):  # another export may have used the same names
            if getattr(sys.modules.get(path.stem), "__file__", str(path)) != str(path):
                del sys.modules[path.stem]
        if self.manifest["stands_in_for"]:
            _stand_in(self.manifest["stands_in_for"])

    def _seed(self, fold: int | str, purpose: Purpose, *indices: int) -> None:
        number, *member = (0 if own == "all" else int(own) for own in str(fold).split("-member-"))
        seed_globals(self.manifest["seed"], purpose, number, 0, *member, *indices)


def _stand_in(package: str) -> None:
    """The model's code may import `ModelInfo` or a layer from the trainer. If that is absent, the copy serves."""
    try:
        importlib.import_module(package)
    except ImportError:
        sys.modules[package] = sys.modules[__name__.partition(".")[0]]


@contextmanager
def _callers_generators_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu)


def named_inputs(inputs: Any) -> dict[str, Tensor]:
    """Return the graph's inputs: "input", or "input/0" and so on, or the model's keywords."""
    if isinstance(inputs, Mapping):
        return {path[1:]: tensor for path, tensor in leaves(inputs)}
    return dict(leaves(inputs[0] if isinstance(inputs, tuple) and len(inputs) == 1 else inputs, "input"))


class OnnxModel(nn.Module):
    def __init__(self, path: Path) -> None:
        import onnxruntime

        super().__init__()
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        given, found = named_inputs(keywords or arguments), dict[str, Any]()
        arrays = self.session.run(None, {entry.name: given[entry.name].numpy() for entry in self.session.get_inputs()})
        for entry, array in zip(self.session.get_outputs(), arrays, strict=True):
            *parents, last = entry.name.split("/")
            place = found
            for key in parents:
                place = place.setdefault(key, {})
            place[last] = torch.from_numpy(array)
        return found[OUTPUT]
