"""What every way of stepping the weights has in common."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from torch import Tensor


class Rates(NamedTuple):
    """The settings that may change from one step, or one layer, to the next."""

    lr: float
    momentum: float  # Adam's first beta
    weight_decay: float


class Factors(NamedTuple):
    """What the layer rules say of one parameter."""

    lr: float = 1.0
    gradient: float = 1.0
    decay: float = 1.0

    def applied(self, rates: Rates) -> Rates:
        return Rates(rates.lr * self.lr, rates.momentum, rates.weight_decay * self.decay)


Groups = Mapping[Factors, int]
"""For each set of factors, the mask of the parameters that have it."""


class LossAndGradient(NamedTuple):
    """A batch's loss and flat gradient at the current weights. Outside `mask`, the gradient is stale."""

    loss: float
    gradient: Tensor
    mask: int


Closure = Callable[[], LossAndGradient]
"""Computes the same batch again, at the weights as they are now. It overwrites any earlier `LossAndGradient`."""


class Method(Protocol):
    rates: Rates
    """Those that it was configured with."""

    def step(self, result: LossAndGradient, rates: Rates, closure: Closure) -> None: ...

    def forget_momentum(self) -> None: ...

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Take over what `state_dict` gave. Raises KeyError for the state of another method."""


def grouped(factors: Sequence[Factors]) -> Groups:
    groups: dict[Factors, int] = {}
    for index, own in enumerate(factors):
        groups[own] = groups.get(own, 0) | 1 << index
    return groups


def within(groups: Groups, mask: int) -> Groups:
    return {factors: members & mask for factors, members in groups.items() if members & mask}


@contextmanager
def undone_on_failure(method: Method, weights: Tensor) -> Iterator[Tensor]:
    """A stop may come in the middle of a step, and its checkpoint must be of the round's boundary.

    Yields a copy of the weights as they were.
    """
    before, state = weights.clone(), {name: tensor.clone() for name, tensor in method.state_dict().items()}
    try:
        yield before
    except BaseException:
        weights.copy_(before)
        method.load_state_dict(state)
        raise
