"""An exported ONNX graph, which is called as the model was."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from parallel_trainer.support.nested import leaves

OUTPUT = "output"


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
