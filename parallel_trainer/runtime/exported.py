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

from parallel_trainer.runtime.batches import Collate, dtype_of
from parallel_trainer.runtime.calls import bound, takes
from parallel_trainer.runtime.estimates import MeanPrediction
from parallel_trainer.runtime.info import stored_info
from parallel_trainer.runtime.predicting import Predictor
from parallel_trainer.runtime.preprocessing import Json, Scaling, from_entry
from parallel_trainer.runtime.rows import ReadFile, rows_of
from parallel_trainer.runtime.weights import cast, force_restarts, from_stored, restored, to_channels_last
from parallel_trainer.runtime.windows import Windowing
from parallel_trainer.support.nested import leaves
from parallel_trainer.support.seeds import Purpose, seed_globals

OUTPUT = "output"
"""The name of an ONNX graph's output, or the first part of its outputs' names."""

_OPTIONAL = {"images": None, "sequences": None, "target_scaling": None, "per_step_outputs": False}  # in format 1


class ExportedModels:
    def __init__(self, folder: Path, read_file: ReadFile) -> None:
        self._folder, self._read_file = folder, read_file

    @functools.cached_property
    def _manifest(self) -> Json:
        return dict(json.loads((self._folder / "export.json").read_bytes()))

    def preprocessing(self, fold: int | str) -> Json:
        return {**_OPTIONAL, **json.loads((self._folder / f"fold-{fold}" / "preprocessing.json").read_bytes())}

    def load(self, fold: int | str, model: nn.Module | None, preprocessing: Json) -> nn.Module:
        folder, format_ = self._folder / f"fold-{fold}", self._manifest.get("format")
        dtype, epoch = dtype_of(preprocessing["precision"]), self._manifest["epochs"][str(fold)]
        if format_ == "onnx":
            return OnnxModel(folder / "model.onnx")
        with _callers_generators_kept(), torch.no_grad():
            if format_ == "huggingface":
                model = self._from_pretrained(folder)
                cast(model, dtype)
                return model.eval()
            weights = from_stored(load_file(folder / "weights.safetensors"))
            model = self._build(fold, preprocessing) if model is None else model
            if self._manifest["channels_last"]:
                to_channels_last(model)
            if steps := (preprocessing["sequences"] or {}).get("reinitialise_every"):
                force_restarts(model, steps)
            return restored(model, weights, dtype, epoch, functools.partial(self._seed, fold))

    def prepare(self, given: Sequence[Any], preprocessing: Json) -> list[Any] | dict[str, Any]:
        rows = rows_of(given, preprocessing, self._manifest, self._collate(None), self._read_file)
        inputs = rows.inputs(preprocessing)(np.concatenate(rows.shards(self._manifest["shard_size"])))
        return inputs if isinstance(inputs, dict) else list(inputs) if isinstance(inputs, tuple) else [inputs]

    def predict(self, given: Sequence[Any], model: nn.Module | None, collate: Collate | None) -> tuple[Any, Any]:
        manifest = self._manifest
        by_fold = {fold: self.preprocessing(fold) for fold in manifest["folds"]}
        first = next(iter(by_fold.values()))
        mean = MeanPrediction(first["task"], manifest["returns"], manifest["class_axis"])
        with _callers_generators_kept():
            rows = rows_of(given, first, manifest, self._collate(collate), self._read_file)
            for fold, own in by_fold.items():
                predictor = self._predictor(fold, self.load(fold, model, own), own)
                mean.add(predictor.outputs(rows.shards(manifest["shard_size"]), rows.inputs(own)))
        found = mean.labelled(first["classes"], first["target_shape"], manifest.get("threshold"))
        return found["predictions"], found.get("probabilities")

    def _predictor(self, fold: int | str, model: nn.Module, preprocessing: Json) -> Predictor:
        manifest, sequences = self._manifest, preprocessing["sequences"]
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
        )

    def _build(self, fold: int | str, preprocessing: Json) -> nn.Module:
        if self._manifest["factory"] is None:
            raise ValueError("The model's code was not exported. Pass an instance as `model`.")
        factory, arguments = self._find(self._manifest["factory"]), dict(self._manifest["args"])
        if isinstance(factory, nn.Module):
            return copy.deepcopy(factory)
        if takes(factory, "info"):
            arguments["info"] = stored_info(preprocessing, fold)
        self._seed(fold, Purpose.INITIAL_WEIGHTS)  # for what is drawn at random and is in no weights file
        model: nn.Module = factory(**arguments)
        return model

    def _from_pretrained(self, folder: Path) -> nn.Module:
        """An adapter goes on top of the base that it names, which gets the saved config for the size of its head."""
        classes, arguments = self._manifest["pretrained"], [str(folder)]
        if classes["base"]:
            base = self._find(classes["base"])
            name = json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
            arguments.insert(0, base.from_pretrained(name, config=base.config_class.from_pretrained(folder / "base")))
        model: nn.Module = self._find(classes["class"]).from_pretrained(*arguments)
        return model

    def _collate(self, given: Collate | None) -> Collate | None:
        part = self._manifest["collate"]
        if given is not None or part is None:
            return given
        if part["factory"] is None:
            raise ValueError("The code of data.collate was not exported. Pass the function to predict as `collate`.")
        with _callers_generators_kept():
            return bound(self._find(part["factory"]), part["args"])

    def _find(self, reference: str) -> Any:
        code, (module, _, name) = self._folder / "code", reference.partition(":")
        sys.path[:] = [str(code), *(entry for entry in sys.path if entry != str(code))]
        for path in code.glob("*.py"):  # another export may have used the same names
            if getattr(sys.modules.get(path.stem), "__file__", str(path)) != str(path):
                del sys.modules[path.stem]
        if self._manifest["stands_in_for"]:
            _stand_in(self._manifest["stands_in_for"])
        seed_globals(0, Purpose.IMPORT)
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))

    def _seed(self, fold: int | str, purpose: Purpose, *indices: int) -> None:
        seed_globals(self._manifest["seed"], purpose, 0 if fold == "all" else int(fold), 0, *indices)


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
