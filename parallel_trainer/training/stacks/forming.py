"""Makes a stack of folds whose configs allow it, as far as their models turn out to be alike."""

from parallel_trainer.training.stacks.eligibility import has_manual_backward
from parallel_trainer.training.stacks.mlp.provider import MlpProvider
from parallel_trainer.training.stacks.provider import CannotStack, Member, Provider
from parallel_trainer.training.stacks.recorded.provider import RecordedProvider
from parallel_trainer.training.stacks.stack import Stack, data_form

_MOST_WEIGHTS = 100_000  # past that, arithmetic outweighs dispatch, and a stack outgrows the cache


class StackBuilder:
    """Give it each member as soon as its model is built, and before the next one is. Raises `CannotStack`."""

    def __init__(self, first: Member) -> None:
        if len(first.state.flat_model.all_weights) > _MOST_WEIGHTS:
            raise CannotStack(f"it has more than {_MOST_WEIGHTS:,} weights")
        self.members = [first]
        self._form = data_form(first.fold)
        self._provider: Provider = (
            MlpProvider(first) if has_manual_backward(first.fold.trial) else RecordedProvider(first)
        )

    def add(self, member: Member) -> bool:
        """Return False for one that differs from the first in more than its weights."""
        if fits := self._provider.fits(member) and data_form(member.fold) == self._form:
            self.members.append(member)
        return fits

    def build(self) -> Stack:
        if len(self.members) == 1:
            raise CannotStack("its folds differ in more than their weights")
        return Stack(self.members, self._provider)
