"""Sorts folds whose configs allow it into stacks, by what their models turn out to be."""

from collections.abc import Sequence

from parallel_trainer.training.stacks.eligibility import has_manual_backward
from parallel_trainer.training.stacks.mlp.provider import MlpProvider
from parallel_trainer.training.stacks.provider import CannotStack, Member, Provider
from parallel_trainer.training.stacks.recorded.provider import RecordedProvider
from parallel_trainer.training.stacks.stack import Stack, data_form

_MOST_WEIGHTS = 100_000  # past that, arithmetic outweighs dispatch, and a stack outgrows the cache


def provider_for(member: Member) -> Provider:
    """Raises `CannotStack`, with the reason."""
    if member.state.flat_model.layout.size > _MOST_WEIGHTS:
        raise CannotStack(f"it has more than {_MOST_WEIGHTS:,} weights")
    return MlpProvider(member) if has_manual_backward(member.fold.trial) else RecordedProvider(member)


def form_stacks(members: Sequence[Member]) -> tuple[list[Stack], str | None]:
    """Return the stacks, and why any member is in none. Folds differ, for one, in a table's number of categories."""
    stacks: list[Stack] = []
    reason, rest = None, list(members)
    forms = {member: data_form(member.fold) for member in members}
    while len(rest) > 1:
        try:
            provider = provider_for(rest[0])
        except CannotStack as refusal:
            return stacks, str(refusal)
        alike = [member for member in rest if forms[member] == forms[rest[0]] and provider.fits(member)]
        if len(alike) > 1:
            stacks.append(Stack(alike, provider))
        else:
            reason = "its folds differ in more than their weights"
        rest = [member for member in rest[1:] if member not in alike]
    return stacks, reason
