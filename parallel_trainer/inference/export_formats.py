"""Writes each fold's model in another library's format: as an ONNX graph, or as a folder for `from_pretrained`.

Each writer returns its entries of export.json. A graph goes from the model's inputs to its raw outputs.
"""

import importlib.util
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from parallel_trainer.config.built_in import OF_THE_LOSS
from parallel_trainer.config.schema import Config
from parallel_trainer.inference.export_proof import sample_rows
from parallel_trainer.inference.saved_models import SavedModels, targets_as
from parallel_trainer.runtime.calls import model_output
from parallel_trainer.runtime.exported import OUTPUT, named_inputs
from parallel_trainer.storage.files.atomic import storing
from parallel_trainer.support import private_api
from parallel_trainer.support.errors import InputError, missing_extra
from parallel_trainer.support.nested import as_dicts, leaves, map_leaves

_TRACED_ROWS = 3  # the proof takes more, and so finds a graph that holds only for these


class _Graph(nn.Module):
    """Takes and gives flat tensors. `form` is a sample of the model's inputs."""

    def __init__(self, model: nn.Module, form: Any, config: Config) -> None:
        super().__init__()
        self.model, self._field, self._targets_as = model, config.model.output, targets_as(config)
        self._form = map_leaves(lambda tensor: True, form)

    def named_outputs(self, *tensors: Tensor) -> dict[str, Tensor]:
        rest = iter(tensors)
        output = model_output(self.model, map_leaves(lambda _: next(rest), self._form), self._field, self._targets_as)
        return dict(leaves(as_dicts(lambda leaf: leaf if isinstance(leaf, Tensor) else None, output), OUTPUT))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named_outputs(*tensors).values())


def write_onnx(saved: SavedModels, output: Path) -> dict[str, Any]:
    for package in ("onnxscript", "onnxruntime"):
        if importlib.util.find_spec(package) is None:
            raise missing_extra("--format onnx", package)
    config = saved.config
    if config.sequences:
        raise InputError("An ONNX graph cannot hold the windows and the state of `sequences`. Leave --format out.")
    sample = sample_rows(saved)
    for model, fold, module in saved.as_modules(sample.source, sample.rows):
        fetched = fold.trial.source.fetch(sample.rows[:_TRACED_ROWS], False, 0)
        inputs = fold.trial.source.assemble(fetched, fold.scalings, fold.trial.dtype)[0]
        if others := [leaf for _, leaf in leaves(inputs) if not isinstance(leaf, Tensor)]:
            message = f"ONNX takes only tensors, but the model is given a {type(others[0]).__name__}."
            raise InputError(f"{message} Leave --format out.")
        graph = _Graph(module, inputs, config).eval()
        program = _traced(graph, named_inputs(inputs))
        path = output / model.fold.folder_name / "model.onnx"
        with storing(path):
            path.parent.mkdir(parents=True)
            program.save(path)
    return {"format": "onnx", "output": None, "targets_as": None}


def _traced(graph: _Graph, inputs: dict[str, Tensor]) -> Any:
    """Every axis is left free that the model does not fix."""
    tensors = tuple(inputs.values())
    free = tuple(dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO) for tensor in tensors)
    logging.disable(logging.ERROR)  # the exporter tells of its own affairs
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            names = list(graph.named_outputs(*tensors))
            return torch.onnx.export(
                graph, tensors, input_names=list(inputs), output_names=names, dynamic_shapes=(free,), verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"PyTorch cannot turn this model into ONNX: {cause}\nA forward pass must not branch on a tensor's values. "
            "Rewrite that part, or leave --format out."
        ) from None
    finally:
        logging.disable(logging.NOTSET)


def write_pretrained(saved: SavedModels, output: Path) -> dict[str, Any]:
    collate, classes = saved.config.data.collate, saved.preprocessing.targets.classes
    held = getattr(saved.loader.function(collate, "data.collate"), "__dict__", {}) if collate else {}
    processors = [value for value in held.values() if _can_save(value)]  # such as a tokenizer
    sample = sample_rows(saved)
    for model, _, module in saved.as_modules(sample.source, sample.rows):
        if not _can_save(module):
            raise InputError(
                f"--format huggingface needs a model that has save_pretrained, and a {type(module).__name__} has none. "
                "Have the factory return the Hugging Face or PEFT model itself, or leave --format out."
            )
        for name in [name for name in private_api.own_parameters(module) if name.startswith(OF_THE_LOSS)]:
            delattr(module, name)
        whole: Any = module
        base = whole.get_base_model() if hasattr(whole, "peft_config") else whole
        if (
            classes
            and isinstance(classes[0], str)
            and getattr(getattr(base, "config", None), "num_labels", None) == len(classes)
        ):
            base.config.id2label, base.config.label2id = dict(enumerate(classes)), {c: i for i, c in enumerate(classes)}
        folder = output / model.fold.folder_name
        with storing(folder):
            for savable in [whole, *processors]:
                savable.save_pretrained(folder)
            if base is not whole:  # beside an adapter, it would make `from_pretrained` look for a whole model there
                base.config.save_pretrained(folder / "base")
    return {
        "format": "huggingface",
        "pretrained": {"class": _path_of(whole), "base": None if base is whole else _path_of(base)},
    }


def _can_save(value: Any) -> bool:
    return callable(getattr(value, "save_pretrained", None))


def _path_of(model: Any) -> str:
    return f"{type(model).__module__}:{type(model).__qualname__}"
