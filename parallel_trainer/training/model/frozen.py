"""Weights that training never changes. They lie apart from the rest, so no gradient, state or checkpoint holds them."""

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor, nn

from parallel_trainer.optim.layout import Layout
from parallel_trainer.training.fingerprint import hash_tensors


class Frozen:
    def __init__(self, parameters: Mapping[str, nn.Parameter], dtype: torch.dtype) -> None:
        self.parameters = parameters
        self.layout = Layout(parameters, dtype)
        self.revision = 0
        """Rises when they may have been written, as by a warm start."""
        self._digests: dict[int, str] = {}

    def __bool__(self) -> bool:
        return bool(self.parameters)

    def tensors(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.parameters.items()}

    @property
    def digest(self) -> str:
        if self.revision not in self._digests:
            hash_tensors(digest := xxhash.xxh3_128(), self.tensors())
            self._digests = {self.revision: digest.hexdigest() if self else ""}
        return self._digests[self.revision]

    def among(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the frozen entries of a state dict, under whichever names."""
        places = {parameter.data_ptr() for parameter in self.parameters.values()}
        return {name: tensor for name, tensor in state.items() if tensor.data_ptr() in places}
