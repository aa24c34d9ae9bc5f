"""What a stack holds side by side while it steps: its members' weights, optimizer state and running statistics.

The members' own state changes only when it is handed back, so one that fails on the way is left as it was.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from parallel_trainer.optim.average import Average
from parallel_trainer.optim.built_in import SGD, Adam, BuiltInMethod
from parallel_trainer.optim.method import LossAndGradient
from parallel_trainer.optim.optimizer import Optimizer
from parallel_trainer.support import private_api
from parallel_trainer.training.loop.state import Stepper
from parallel_trainer.training.loop.train import Member


class StepGroup(Stepper):
    """Neighbours that step alike, as one wide model. `weights` and `gradients` are their rows of the stack's."""

    def __init__(self, members: Sequence[Member], weights: Tensor, gradients: Tensor) -> None:
        self._members, leader = members, members[0].state
        config, self._narrow = members[0].fold.config, leader.flat_model.layout
        self._layout, self._gradient = self._narrow.repeated(len(members)), gradients.view(-1)
        factors = list(leader.optimizer.factors) * len(members)
        optimizer = Optimizer(config, None, factors, self._layout, weights.view(-1))
        average = Average(config, self._layout, weights.view(-1))
        super().__init__([replace(leader.phases[0], optimizer=optimizer)], average, leader.progress)
        self._method = _method_of(optimizer)
        self.may_use_threads = _rounds_alike(members[0]) and not config.optimizer.clip_norm
        wide = weights, *(vector.view_as(weights) for vector in self._method.vectors)
        self._held = [list(rows) for rows in zip(*wide, strict=True)]
        self._own = [[m.state.flat_model.weights, *_method_of(m.state.optimizer).vectors] for m in members]

    def take_over(self) -> None:
        leader = self._members[0].state
        for held, own in zip(self._held, self._own, strict=True):
            private_api.foreach_copy(held, own)
        cohorts = _method_of(leader.optimizer).cohorts
        self._method.cohorts = {self._layout.in_every_copy(mask): count for mask, count in cohorts.items()}
        self.average.join([member.state.average for member in self._members])
        self.progress = replace(leader.progress)

    def take_batch(self, mask: int) -> None:
        """Step by the stack's gradients, which one model has for the parameters in `mask`."""
        gradient = LossAndGradient(0.0, self._gradient, self._layout.in_every_copy(mask))
        self.step(self.phases[0], gradient, lambda: gradient)
        self.end_batch({})  # each member has a loss of its own

    def hand_back(self, failed: Sequence[Member]) -> None:
        cohorts = {mask & self._narrow.everything: count for mask, count in self._method.cohorts.items()}
        for number, (member, held, own) in enumerate(zip(self._members, self._held, self._own, strict=True)):
            if member not in failed:
                private_api.foreach_copy(own, held)
                _method_of(member.state.optimizer).cohorts = cohorts
                member.state.average.take_part(self.average, number)
                member.state.progress.lr = self.progress.lr


def step_key(member: Member) -> Hashable:
    """Return what members must share to be in one group."""
    progress, method = member.state.progress, _method_of(member.state.optimizer)
    if not _rounds_alike(member):
        return member
    total = member.fold.batches_per_epoch if member.fold.config.schedule else None
    return (
        member.fold.trial.number,
        progress.epoch,
        progress.steps,
        progress.regime,
        member.state.average.count,
        tuple(method.cohorts.items()),
        total,
    )


def _rounds_alike(member: Member) -> bool:
    """Whether its step has the same bits wherever the vector is cut. That is known only of the fused kernels."""
    return isinstance(_method_of(member.state.optimizer).rule, SGD | Adam)


def _method_of(optimizer: Optimizer) -> BuiltInMethod:
    assert isinstance(optimizer.method, BuiltInMethod)
    return optimizer.method


class RunningStatistics:
    """Copies of the members' BatchNorm buffers, with a row for each member."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self._arrays: dict[tuple[nn.Module, str], np.ndarray] = {}

    def of(self, layer: nn.Module, attribute: str) -> np.ndarray:
        """`layer` is the first member's."""
        if (layer, attribute) not in self._arrays:
            self._arrays[layer, attribute] = np.stack(self._own(layer, attribute))
        return self._arrays[layer, attribute]

    def hand_back(self, failed: Sequence[Member]) -> None:
        for key, rows in self._arrays.items():
            for member, own, row in zip(self._members, self._own(*key), rows, strict=True):
                if member not in failed:
                    own[...] = row

    def _own(self, layer: nn.Module, attribute: str) -> list[np.ndarray]:
        models = [member.state.flat_model for member in self._members]
        number = models[0].batch_norms.layers.index(layer)
        return [model.buffers.published_array(model.batch_norms.layers[number], attribute) for model in models]
