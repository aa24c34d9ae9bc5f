"""Has a trace's steps write into memory that is there already, so that a shard allocates little and stays in the cache.

A result takes the place of an operand that is not needed again, or else a place in a scratch memory. That is shared by
all programs of one owner, so what must outlast the run, or an exchange with other shards, stays out of it.
"""

import bisect
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.support import private_api
from parallel_trainer.training.gradients.trace.program import Step, Trace, View, name_of, with_exact_steps, with_views
from parallel_trainer.training.gradients.trace.shortcuts import with_shortcuts

_ATEN = torch.ops.aten
_SCRATCH_BYTES = 2**24  # beside larger blocks, allocating costs nothing
_ALIGNMENT_BYTES = 64  # as torch's own

# With a place for its result, each of these runs the kernel that it runs without.
_ELEMENTWISE = frozenset(
    """
    abs add addcmul clamp_min div elu_backward exp gelu gelu_backward leaky_relu_backward log mul ne neg sigmoid
    sigmoid_backward silu silu_backward sub tanh tanh_backward threshold_backward
    """.split()
)
_OTHERS = frozenset(
    """
    _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data addmm baddbmm bmm cat gather mean mm
    scatter_add stack sum
    """.split()
)


def new_scratch() -> Tensor:
    """The system backs only the pages that are used."""
    return torch.empty(_SCRATCH_BYTES, dtype=torch.uint8)


def writing_to(step: Step, target: View) -> list[Step] | None:
    """Return steps that leave the result of `step` at `target`, which lies as that does; or None if there are none."""
    name = name_of(step.function)
    if name in ("empty_strided", "empty"):
        return []
    if name == "clone":
        return (
            []
            if step.args[0] == target
            else [Step(_ATEN.copy_.default, (target, step.args[0]), writes=(target.block,))]
        )
    if name == "relu":
        step = replace(step, function=_ATEN.clamp_min.default, args=(*step.args, 0))  # which is its kernel
    elif name not in _ELEMENTWISE and name not in _OTHERS:
        return None
    if (found := _out_form(step.function)) is None:
        return None
    return [Step(found[0], step.args, step.kwargs | {found[1]: target}, writes=(target.block,))]


@functools.cache
def _out_form(operator: Callable[..., Any]) -> tuple[Callable[..., Any], str] | None:
    """Return the overload that takes the same arguments and a place for the result, with the name of that."""
    wanted = [(one.name, str(one.type)) for one in private_api.schema_of(operator).arguments]
    for overload in private_api.overloads_of(name_of(operator)):
        *given, last = private_api.schema_of(overload).arguments
        is_own_kernel = last.is_out and torch.Tag.generated not in overload.tags
        if is_own_kernel and [(one.name, str(one.type)) for one in given] == wanted:
            return overload, last.name
    return None


@dataclass(eq=False)
class _Memory:
    """Holds one block after another."""

    block: int
    start: int = 0  # in bytes
    stop: int = 0
    last_use: int = 0


def optimised(trace: Trace, scratch: Tensor) -> Trace:
    """Return a trace with the same bits, which is only fit to be compiled."""
    return _reusing_memory(with_shortcuts(with_exact_steps(trace)), scratch)


def _reusing_memory(trace: Trace, scratch: Tensor) -> Trace:
    in_scratch, end = next(trace.new_blocks()), len(trace.steps)
    last_use = {view.block: at for at, step in enumerate(trace.steps) for view in step.reads}
    last_use |= {view.block: end for view in trace.outputs}
    last_use |= {view.block: end for step in trace.steps if step.exchanges for view in step.reads}
    pauses = [*(at for at, step in enumerate(trace.steps) if step.exchanges), end]
    homes: dict[int, _Memory] = {}
    taken: list[_Memory] = []  # of the scratch, in order
    steps: list[Step] = []

    def moved(view: View) -> View:
        if (home := homes.get(view.block)) is None:
            return view
        return replace(view, block=home.block, offset=view.offset + home.start // view.dtype.itemsize)

    for at, own in enumerate(trace.steps):
        step, result = replace(own, args=with_views(own.args, moved), kwargs=with_views(own.kwargs, moved)), own.results
        if not isinstance(result, View) or not result.is_dense or result.offset:
            steps.append(step)
            continue
        until = last_use.get(result.block, at)
        is_brief = until < pauses[bisect.bisect(pauses, at)]
        taken = [memory for memory in taken if memory.last_use >= at]
        spent = (homes.get(view.block) for view in _overwritable(own, result))
        home = next((one for one in spent if one and one.last_use == at and (is_brief or one not in taken)), None)
        if home is None and is_brief:
            home = _free_place(taken, in_scratch, result.nbytes, len(scratch))
        homes[result.block] = home or _Memory(result.block)
        if home is None or (writing := writing_to(step, moved(result))) is None:
            homes[result.block], writing = _Memory(result.block), [step]
        elif home.block == in_scratch and home not in taken:
            bisect.insort(taken, home, key=lambda memory: memory.start)
        homes[result.block].last_use = until
        steps += writing
    return Trace(trace.inputs, trace.outside | {in_scratch: scratch}, steps, with_views(trace.outputs, moved))


def _overwritable(step: Step, result: View) -> list[View]:
    """Return the operands of which the step reads each element only to make the one that would lie in its place."""
    name = name_of(step.function)
    if name not in _ELEMENTWISE and name not in ("relu", "clone"):
        return []
    alike = [view for view in step.reads if replace(view, block=result.block) == result]
    return [view for view in alike if all(other == view for other in step.reads if other.block == view.block)]


def _free_place(taken: list[_Memory], block: int, nbytes: int, most_bytes: int) -> _Memory | None:
    nbytes += -nbytes % _ALIGNMENT_BYTES
    starts, stops = itertools.chain([0], (one.stop for one in taken)), [*(one.start for one in taken), most_bytes]
    start = next((start for start, stop in zip(starts, stops, strict=True) if stop - start >= nbytes), None)
    return None if start is None else _Memory(block, start, start + nbytes)
