"""An exported folder's models: builds them as training did, and calls them as `predict` does."""

import copy
import functools
import importlib
import inspect
import json
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from parallel_trainer.data.cuts import cut
from parallel_trainer.data.preprocessing.entries import from_entry
from parallel_trainer.data.preprocessing.scaling import Scaling
from parallel_trainer.inference.exported.frames import read_videos, score_frames
from parallel_trainer.inference.exported.onnx_model import OnnxModel
from parallel_trainer.inference.exported.rows import Rows, dtype_of
from parallel_trainer.models import corrective
from parallel_trainer.models.info import ModelInfo, stored_info
from parallel_trainer.objectives.estimates import MeanPrediction
from parallel_trainer.parts.binding import bound
from parallel_trainer.support.seeds import Purpose, seed_globals
from parallel_trainer.training.model.calls import call, pick
from parallel_trainer.training.model.saved_state import cast, from_stored, is_dense, load_state
from parallel_trainer.training.types.outputs import join, to_arrays

Function = Callable[..., Any]

_OPTIONAL = {"images": None, "sequences": None, "target_scaling": None, "per_step_outputs": False}  # in format 1


class ExportedModels:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @functools.cached_property
    def _manifest(self) -> dict[str, Any]:
        return dict(json.loads((self._folder / "export.json").read_bytes()))

    def preprocessing(self, fold: int | str) -> dict[str, Any]:
        return {**_OPTIONAL, **json.loads((self._folder / f"fold-{fold}" / "preprocessing.json").read_bytes())}

    def load(self, fold: int | str, model: nn.Module | None, preprocessing: dict[str, Any]) -> nn.Module:
        folder, format_ = self._folder / f"fold-{fold}", self._manifest.get("format")
        if format_ == "onnx":
            return OnnxModel(folder / "model.onnx")
        with _callers_generators_kept(), torch.no_grad():
            if format_ == "huggingface":
                cast(model := self._from_pretrained(folder), dtype_of(preprocessing))
                return model.eval()
            weights = from_stored(load_file(folder / "weights.safetensors"))
            model = self._build(fold, preprocessing) if model is None else model
            cast(model, dtype_of(preprocessing))
            load_state(model, weights)
            if callable(set_epoch := getattr(model, "set_epoch", None)):
                self._seed(Purpose.EPOCH, fold, epoch := self._manifest["epochs"][str(fold)])
                set_epoch(epoch)
                load_state(model, weights)
        if steps := (preprocessing["sequences"] or {}).get("reinitialise_every"):
            corrective.force_restarts(model, steps)
        return model.eval()

    def prepare(self, given: Sequence[Any], preprocessing: dict[str, Any]) -> list[Any] | dict[str, Any]:
        rows = Rows(given, preprocessing, self._manifest, self._collate(None))
        inputs = rows.reader(preprocessing)(np.arange(rows.count))
        return inputs if isinstance(inputs, dict) else list(inputs) if isinstance(inputs, tuple) else [inputs]

    def predict(self, given: Sequence[Any], model: nn.Module | None, collate: Function | None) -> tuple[Any, Any]:
        manifest = self._manifest
        by_fold = {fold: self.preprocessing(fold) for fold in manifest["folds"]}
        first = next(iter(by_fold.values()))
        mean = MeanPrediction(first["task"], manifest["returns"], manifest["class_axis"])
        with _callers_generators_kept(), torch.no_grad():
            videos = read_videos(given, first, manifest) if first["sequences"] else None
            rows = None if videos else Rows(given, first, manifest, self._collate(collate))
            for fold, own in by_fold.items():
                loaded = self.load(fold, model, own)
                with torch.autocast("cpu", torch.bfloat16, enabled=own["precision"] == "bfloat16"):
                    scored = (score_frames(loaded, video, own, manifest["output"]) for video in videos or ())
                    outputs = join(list(map(to_arrays, self._outputs(loaded, rows, fold, own) if rows else scored)))
                scaling = own["target_scaling"] and from_entry(own["target_scaling"])
                mean.add(scaling.undo(outputs) if isinstance(scaling, Scaling) else outputs)
        found = mean.labelled(first["classes"], first["target_shape"], manifest.get("threshold"))
        return found["predictions"], found.get("probabilities")

    def _outputs(self, model: nn.Module, rows: Rows, fold: int | str, preprocessing: dict[str, Any]) -> Iterator[Any]:
        manifest, read = self._manifest, rows.reader(preprocessing)
        more = {manifest["targets_as"]: None} if manifest["targets_as"] else {}
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if is_dense(buffer)}
        for position, shard in enumerate(cut(np.arange(rows.count), manifest["shard_size"])):
            for name, buffer in model.named_buffers():  # an observer goes on observing in evaluation
                if name in buffers and buffer.shape == buffers[name].shape and not torch.equal(buffer, buffers[name]):
                    buffer.copy_(buffers[name])
            self._seed(Purpose.EVALUATION, fold, manifest["epochs"][str(fold)], manifest["subset"], position)
            yield pick(call(model, read(shard), **more), manifest["output"], "model.output")

    def _build(self, fold: int | str, preprocessing: dict[str, Any]) -> nn.Module:
        if self._manifest["factory"] is None:
            raise ValueError("The model's code was not exported. Pass an instance as `model`.")
        factory, arguments = self._find(self._manifest["factory"]), dict(self._manifest["args"])
        if isinstance(factory, nn.Module):
            return copy.deepcopy(factory)
        if "info" in inspect.signature(factory).parameters:
            arguments["info"] = stored_info(preprocessing, fold)
        self._seed(Purpose.INITIAL_WEIGHTS, fold)  # for what is drawn at random and is in no weights file
        model: nn.Module = factory(**arguments)
        return model

    def _from_pretrained(self, folder: Path) -> nn.Module:
        """An adapter goes on top of the base that it names, which gets the saved config for the size of its head."""
        classes, arguments = self._manifest["pretrained"], [str(folder)]
        if classes["base"]:
            base = self._find(classes["base"])
            name = json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"]
            arguments.insert(0, base.from_pretrained(name, config=base.config_class.from_pretrained(folder)))
        model: nn.Module = self._find(classes["class"]).from_pretrained(*arguments)
        return model

    def _collate(self, given: Function | None) -> Function | None:
        if given is not None or (part := self._manifest["collate"]) is None:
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

    def _seed(self, purpose: Purpose, fold: int | str, *indices: int) -> None:
        seed_globals(self._manifest["seed"], purpose, 0 if fold == "all" else int(fold), 0, *indices)


def _stand_in(package: str) -> None:
    """The model's code may import `ModelInfo` or a layer from the trainer, which need not be installed."""
    try:
        importlib.import_module(package)
    except ImportError:
        own = sys.modules[package] = sys.modules[__name__.partition(".")[0]]
        layers = {name: value for name, value in vars(corrective).items() if isinstance(value, type)}
        vars(own).update(layers, ModelInfo=ModelInfo)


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
