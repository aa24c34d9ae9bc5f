"""Holds a trace to the operators that eager code really calls.

While a tracer listens, some of torch's C++ takes another path. Eager `prod` looks for zeros before it chooses a formula
for its gradient, and eager `cross_entropy` with weights and smoothing selects the rows that count. Under a tracer both
use formulas that read no value, and that round otherwise, though perhaps only in the rare shard that has such a row.

The profiler changes no path. So a trace stands only if the profile of an eager pass shows the same kernels in the same
order. What a kernel reads within itself is harmless, since the trace calls that kernel too.
"""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Sequence

import torch

from parallel_trainer.support import private_api
from parallel_trainer.support.private_api import ProfiledCall
from parallel_trainer.training.gradients.trace.program import NotTraceable

# They compute nothing, though their schemas do not say so.
_INERT = frozenset(["empty", "_unsafe_view"])


def require_same_kernels(eager: Sequence[ProfiledCall], traced: Iterable[str]) -> None:
    """Raise `NotTraceable` unless a profile consists of the operators of these names."""
    pending = deque(_family(name) for name in traced if not _computes_nothing(name))
    for call in eager:
        _match(call, pending, call.name)
    if pending:
        raise NotTraceable(f"it calls {pending[0]} only while it is traced")


def _match(call: ProfiledCall, pending: deque[str], outermost: str) -> None:
    """Take the kernels of `call` from the front of `pending`."""
    namespace, _, name = call.name.partition("::")
    if name == "empty":  # which fills its memory if deterministic algorithms are asked for
        return
    computes = namespace == "aten" and not _computes_nothing(name)
    if computes:
        # Before a write in place, autograd may copy what the backward pass needs. A profile shows that within the call.
        copies = name.endswith("_") and call.calls and call.calls[0].name == "aten::clone"
        if (copies and _take(pending, "clone", _family(name))) or _take(pending, _family(name)):
            return
    composite, before = _are_composite(name) if computes else [True], len(pending)
    if any(composite):
        for inner in call.calls:
            _match(inner, pending, outermost)
    if not all(composite) and len(pending) == before:
        where = outermost.rpartition(":")[2].strip()
        raise NotTraceable(f"it runs {where}, in which torch reads values, or takes another path while it is traced")


def _take(pending: deque[str], *names: str) -> bool:
    """Remove these names from the front of `pending`, if that is where they are."""
    if tuple(itertools.islice(pending, len(names))) != names:
        return False
    for _ in names:
        pending.popleft()
    return True


def _family(name: str) -> str:
    """Give one name to the forms of a kernel that differ only in where its result lies.

    Under a tracer, torch calls `add` for `add_`, `index_put` for `_index_put_impl_`, and `new_zeros` for `zeros`.
    """
    return name.strip("_").removesuffix("_impl").removeprefix("new_")


@functools.cache
def _computes_nothing(name: str) -> bool:
    """Tell an operator that only makes views or reserves memory. `reshape` and its like may copy, and are composite."""
    kernels = [one for one in private_api.overloads_of(name) if not private_api.is_composite(one)]
    return name in _INERT or any(one.is_view or torch.Tag.inplace_view in one.tags for one in kernels)


@functools.cache
def _are_composite(name: str) -> list[bool]:
    """A profile does not say which overload ran. A tracer never sees a composite one, only what that calls."""
    return list(map(private_api.is_composite, private_api.overloads_of(name)))
