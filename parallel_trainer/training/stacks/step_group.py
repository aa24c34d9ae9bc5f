"""Neighbouring members that step alike are one wide model to the loop's own optimizer and average."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from parallel_trainer import private_api
from parallel_trainer.optim.average import Average
from parallel_trainer.optim.built_in import BuiltInMethod
from parallel_trainer.optim.method import LossAndGradient
from parallel_trainer.optim.optimizer import Optimizer
from parallel_trainer.optim.rules import SGD, Adam
from parallel_trainer.training.stacks.provider import Member


class StepGroup:
    """`weights` and `gradients` are the members' rows of the stack's. Their own state changes only in `hand_back`."""

    def __init__(self, members: Sequence[Member], weights: Tensor, gradients: Tensor) -> None:
        self._members, leader = members, members[0]
        config, self._narrow = leader.fold.config, leader.state.flat_model.layout
        self._layout, self._gradient = self._narrow.repeated(len(members)), gradients.view(-1)
        factors = list(leader.state.optimizer.factors) * len(members)
        self._optimizer = Optimizer(config, None, factors, self._layout, weights.view(-1))
        self._average = Average(config, self._layout, weights.view(-1))
        self._method = _method_of(self._optimizer)
        wide = weights, *(vector.view_as(weights) for vector in self._method.vectors)
        self._held = [list(rows) for rows in zip(*wide, strict=True)]
        self._own = [[m.state.flat_model.weights, *_method_of(m.state.optimizer).vectors] for m in members]

    def take_over(self) -> None:
        state = self._members[0].state
        for held, own in zip(self._held, self._own, strict=True):
            private_api.foreach_copy(held, own)
        cohorts = _method_of(state.optimizer).cohorts
        self._method.cohorts = {self._layout.in_every_copy(mask): count for mask, count in cohorts.items()}
        self._average.take_over(state.average)

    def step(self, ahead: int, mask: int) -> None:
        """Take the step that is `ahead` steps past the members' own progress."""
        state = self._members[0].state
        gradient = LossAndGradient(0.0, self._gradient, self._layout.in_every_copy(mask))
        self._average.before_step()
        self._optimizer.step(gradient, state.rates(ahead), lambda: gradient)
        self._average.after_step(state.progress.epoch + 1, state.progress.batch + ahead)

    def hand_back(self, failed: Sequence[Member]) -> None:
        cohorts = {mask & self._narrow.everything: count for mask, count in self._method.cohorts.items()}
        for member, held, own in zip(self._members, self._held, self._own, strict=True):
            if member not in failed:
                private_api.foreach_copy(own, held)
                _method_of(member.state.optimizer).cohorts = cohorts
                member.state.average.take_over(self._average)


def step_key(member: Member) -> Hashable:
    """Return what members must share to be in one group."""
    progress, method = member.state.progress, _method_of(member.state.optimizer)
    # Only the fused kernels are known to round alike in their vector loop and their scalar one.
    if not isinstance(method.rule, SGD | Adam) or member.state.average.is_wanted:
        return member
    total = member.fold.batches_per_epoch if member.fold.config.schedule else None
    return (
        member.fold.trial.number,
        progress.epoch,
        progress.steps,
        progress.regime,
        tuple(method.cohorts.items()),
        total,
    )


def _method_of(optimizer: Optimizer) -> BuiltInMethod:
    assert isinstance(optimizer.method, BuiltInMethod)
    return optimizer.method
