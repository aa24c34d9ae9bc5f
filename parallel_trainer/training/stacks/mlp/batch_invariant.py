"""Operations on a stack of members, each of which gets the bits that it would get alone."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

_LANES = 64  # the most elements that a vectorised loop takes in one turn
_PROBED_MEMBERS = 32

Operation = Callable[..., Tensor]


def elementwise(function: Operation, *tensors: Tensor) -> Tensor:
    """Pad the tensors so that no element is left to a scalar loop, whose `exp` and `tanh` round differently."""
    count = tensors[0].numel()
    if count % _LANES == 0:
        return function(*tensors)
    padded = (functional.pad(tensor.reshape(-1), (0, -count % _LANES)) for tensor in tensors)
    return function(*padded)[:count].view(tensors[0].shape)


class BatchInvariant:
    """A product or a sum. How a library orders its additions depends on the shapes and on the CPU.

    So each shape is first tried on random numbers, and is run member by member if the stack's bits are not those.
    """

    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        self._ways: dict[torch.Size, Operation] = {}

    def __call__(self, *tensors: Tensor) -> Tensor:
        """The first tensor's shape must imply the others'."""
        shape = tensors[0].shape
        if (way := self._ways.get(shape)) is None:
            way = self._ways[shape] = self._operation if shape[0] == 1 or self._agrees(tensors) else self._one_by_one
        return way(*tensors)

    def _one_by_one(self, *tensors: Tensor) -> Tensor:
        # Copies, since a member alone has memory that is aligned.
        members = zip(*(tensor.split(1) for tensor in tensors), strict=True)
        return torch.cat([self._operation(*(part.clone() for part in parts)) for parts in members])

    def _agrees(self, tensors: tuple[Tensor, ...]) -> bool:
        generator = torch.Generator().manual_seed(0)
        for _ in range(0, _PROBED_MEMBERS, len(tensors[0])):
            samples = [t.new_empty_strided(t.shape, t.stride()).uniform_(-1, 1, generator=generator) for t in tensors]
            if not self._operation(*samples).equal(self._one_by_one(*samples)):
                return False
        return True
