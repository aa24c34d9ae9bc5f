"""Writes each fold's model as an ONNX graph, from the model's inputs to its raw outputs."""

import importlib.util
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from parallel_trainer.inference.export_proof import sample_rows
from parallel_trainer.inference.exported.onnx_model import OUTPUT, named_inputs
from parallel_trainer.inference.saved_models import SavedModels
from parallel_trainer.storage.files.atomic import storing
from parallel_trainer.support.errors import InputError, missing_extra
from parallel_trainer.support.nested import as_dicts, leaves, map_leaves
from parallel_trainer.training.model.calls import call, pick

_TRACED_ROWS = 3  # the proof takes more, and so finds a graph that holds only for these


class _Graph(nn.Module):
    """Takes and gives flat tensors. `form` is a sample of the model's inputs."""

    def __init__(self, model: nn.Module, form: Any, keywords: dict[str, None], field: str | int | None) -> None:
        super().__init__()
        self.model, self._keywords, self._field = model, keywords, field
        self._form = map_leaves(lambda tensor: True, form)

    def named_outputs(self, *tensors: Tensor) -> dict[str, Tensor]:
        rest = iter(tensors)
        output = call(self.model, map_leaves(lambda _: next(rest), self._form), **self._keywords)
        output = pick(output, self._field, "model.output")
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
    sample, targets_as = sample_rows(saved), config.loss and config.loss.args.get("targets_as")
    for model, fold, module in saved.as_modules(sample.source):
        fetched = sample.source.fetch(sample.rows[:_TRACED_ROWS], False, 0)
        inputs = sample.source.assemble(fetched, fold.scalings, fold.trial.dtype)[0]
        if others := [leaf for _, leaf in leaves(inputs) if not isinstance(leaf, Tensor)]:
            message = f"ONNX takes only tensors, but the model is given a {type(others[0]).__name__}."
            raise InputError(f"{message} Leave --format out.")
        graph = _Graph(module, inputs, {targets_as: None} if targets_as else {}, config.model.output).eval()
        program = _traced(graph, named_inputs(inputs))
        with storing(path := output / f"fold-{model.fold}" / "model.onnx"):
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
