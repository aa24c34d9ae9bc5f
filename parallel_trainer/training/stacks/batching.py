"""Turns a shard's trace into one for all members of a stack, in which each has the bits that it would have alone.

`parts_of` splits the trace into constants, random draws, and what depends on a member's data or weights. `batched`
widens that last part. Each block then holds the members' blocks one after another, so a view only gains a first axis.
An operator is batched if that gives the members' own bits on random numbers with zeros and ties among them; otherwise
it is called for one member after another. The chosen ways are then traced, so that their Python runs only once.
"""

import functools
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from parallel_trainer.support import private_api
from parallel_trainer.training.gradients.trace.program import (
    Exchanging,
    NotTraceable,
    Step,
    Trace,
    View,
    fastest,
    same_bits,
    views_in,
    with_views,
)
from parallel_trainer.training.gradients.trace.shard_trace import ShardTrace
from parallel_trainer.training.gradients.trace.tracer import Tracer
from parallel_trainer.training.stacks.rules import Way, candidates

_ALIGNMENT_BYTES = 64
_ALIGNMENT_ELEMENTS = 64
_PROBED_VALUES = 128  # of each result: few can agree by luck
_MOST_PROBES = 16
_SAMPLED_VALUES = 16_411  # a prime, so that they repeat in no row or member
_ZEROED, _TIED = 0.05, 0.9  # a probe's values become ±0 below the first size, and stop at the second

_probed: dict[tuple[Way, str], int] = {}  # which candidate gave the bits, for an operator with such arguments


class Parts(NamedTuple):
    """The inputs of `main` are the shard's, then the outputs of `noise`, of `constants`, and then the `spans`.

    All but the shard's are given flat.
    """

    main: Trace
    noise: Trace
    constants: Trace
    spans: list[View]  # of the blocks that outlive the shard, apart from the weights


def parts_of(traced: ShardTrace) -> Parts:
    trace = traced.trace
    made = {view.block: view for view in views_in([step.results for step in trace.steps])}
    varying = {view.block for view in trace.inputs} | trace.outside.keys()
    drawn: set[int] = set()
    passed: dict[int, View] = {}  # from the early steps to the main ones
    early, main = [], []
    for step in trace.steps:
        blocks = {view.block for view in step.reads}
        if blocks.isdisjoint(varying) and passed.keys().isdisjoint(step.writes) and not step.exchanges:
            early.append(step)
            drawn |= step.changes if step.draws or blocks & drawn else set()
        elif step.draws:
            raise NotTraceable("what it draws depends on a tensor's values")
        else:
            passed |= {block: made[block] for block in blocks - varying}
            main.append(step)
            varying |= step.changes
    passed |= {view.block: made[view.block] for view in trace.outputs if view.block not in varying}
    noise = [view for block, view in passed.items() if block in drawn]
    constants = [view for block, view in passed.items() if block not in drawn]

    numbers = trace.new_blocks()
    overwritten = {block for step in main for block in step.writes}
    kept = [replace(view, block=next(numbers)) if view.block in overwritten else view for view in noise + constants]
    pairs = zip(kept, noise + constants, strict=True)
    copies = [Step(torch.ops.aten.clone.default, (own,), {}, view) for own, view in pairs if own != view]
    spans: dict[View, View] = {}

    def on_its_span(view: View) -> View:
        if view.block not in trace.outside or view.block == traced.weights:
            return view
        before = view.offset % _ALIGNMENT_ELEMENTS
        span = View(view.block, (before + view.extent,), (1,), view.offset - before, view.dtype)
        own = spans.setdefault(span, replace(span, block=next(numbers), offset=0))
        return replace(view, block=own.block, offset=before)

    steps = [replace(s, args=with_views(s.args, on_its_span), kwargs=with_views(s.kwargs, on_its_span)) for s in main]
    outputs = with_views(trace.outputs, on_its_span)
    return Parts(
        Trace([*trace.inputs, *kept, *spans.values()], {}, [*copies, *steps], outputs),
        Trace([], {}, early, [view.flat for view in noise]).pruned(),
        Trace([], {}, [step for step in early if not step.changes & drawn], [view.flat for view in constants]),
        list(spans),
    )


@dataclass(frozen=True)
class Numbers:
    """An argument in which the members differ."""

    each: tuple[float, ...]


def without_numbers(steps: Sequence[Step]) -> tuple[list[Step], tuple[float, ...]]:
    """Return the steps with blanks for their fractional arguments, and those."""
    found: list[float] = []

    def blank(number: float) -> Numbers:
        found.append(number)
        return Numbers(())

    return [_mapping_numbers(step, blank) for step in steps], tuple(found)


def with_numbers(steps: Sequence[Step], by_member: Sequence[Sequence[float]]) -> list[Step]:
    """Give each member its own numbers, as `without_numbers` lists them."""
    merged = (each[0] if len(set(map(repr, each))) == 1 else Numbers(each) for each in zip(*by_member, strict=True))
    return [_mapping_numbers(step, lambda number: next(merged)) for step in steps]


def _mapping_numbers(step: Step, function: Callable[[float], Any]) -> Step:
    def mapped(value: Any) -> Any:
        return function(value) if type(value) is float else value

    return replace(step, args=tuple(map(mapped, step.args)), kwargs={k: mapped(v) for k, v in step.kwargs.items()})


def batched(trace: Trace, inputs: Sequence[Tensor], count: int) -> Trace:
    """Each of `inputs` holds the blocks of `count` members, and a tensor in `trace.outside` has a row for each.

    The trace is run on them, and the new one takes tensors that lie as they do.
    """
    given = dict(zip((view.block for view in trace.inputs), inputs, strict=True)) | trace.outside
    spans = {block: tensor.stride(0) for block, tensor in trace.outside.items()}
    spans |= {view.block: view.extent for view in [*trace.inputs, *views_in([step.results for step in trace.steps])]}

    def lifted(view: View) -> View:
        return replace(view, shape=(count, *view.shape), strides=(spans[view.block], *view.strides))

    steps, blocks = [], dict(given)
    for own in trace.steps:
        args, kwargs, made = with_views((own.args, own.kwargs, own.results), lifted)
        step = Step(own.function, args, kwargs, made, own.writes)
        if not own.exchanges:
            alone = functools.partial(_one_by_one, fastest(own.function), count, made, not own.writes)
            is_alike = count > 1 and not any(isinstance(value, Numbers) for value in (*args, *kwargs.values()))
            ways = [functools.partial(_laid_out, way, made) for way in candidates(own)] if is_alike else []
            step = replace(step, function=_first_that_agrees(ways, alone, step, blocks) if ways else alone)
        steps.append(step)
        _take(step, step.function, blocks)
    blocks.clear()
    tracer = Tracer(inputs, lambda: list(trace.outside.values()))

    def run() -> list[Tensor]:
        for step in steps:
            if isinstance(step.function, Exchanging):
                _take(step, functools.partial(_exchanging, tracer, step.function), given)
            else:
                _take(step, step.function, given)
        return [_seen(lifted(view), given) for view in trace.outputs]

    return tracer.trace(run).pruned()


def _exchanging(tracer: Tracer, exchanging: Exchanging, *values: Tensor) -> Any:
    return tracer.exchange(exchanging.of(*values))


def _take(step: Step, way: Way, blocks: dict[int, Tensor]) -> None:
    results = _call(way, step, blocks)
    pairs = zip(step.results, results, strict=True) if isinstance(step.results, tuple) else [(step.results, results)]
    blocks |= {view.block: tensor for view, tensor in pairs if view}


def _seen(view: View, blocks: dict[int, Tensor]) -> Tensor:
    return blocks[view.block].as_strided(view.shape, view.strides, view.offset)


def _call(way: Way, step: Step, blocks: dict[int, Tensor]) -> Any:
    args, kwargs = with_views((step.args, step.kwargs), lambda view: _seen(view, blocks))
    return way(*args, **kwargs)


def _first_that_agrees(ways: Sequence[Way], alone: Way, step: Step, blocks: dict[int, Tensor]) -> Way:
    """A search makes many stacks that differ in a constant or two. Indices are probed each time, as they come."""
    numbers: dict[int, int] = {}
    form = with_views(
        (step.args, step.kwargs, step.results),
        lambda view: replace(view, block=numbers.setdefault(view.block, len(numbers))),
    )
    key = step.function, repr(form)
    if key not in _probed or not all(view.dtype.is_floating_point for view in step.reads):
        _probed[key] = next((at for at, way in enumerate(ways) if _agrees(way, alone, step, blocks)), len(ways))
    return [*ways, alone][_probed[key]]


def _agrees(way: Way, alone: Way, step: Step, blocks: dict[int, Tensor]) -> bool:
    starts, views = random.Random(0), [*views_in(step.results)]
    fewest = min((view.extent for view in views if view.dtype.is_floating_point), default=_PROBED_VALUES)
    with suppress(RuntimeError, IndexError, TypeError, ValueError, AttributeError):  # the way is for other arguments
        for _ in range(min(_MOST_PROBES, -(-_PROBED_VALUES // max(1, fewest)))):
            samples = {view.block: _sample(blocks[view.block], starts) for view in step.reads}
            outcomes = []
            for each in (way, alone):
                own = samples | {block: samples[block].clone() for block in step.writes}
                results = _call(each, step, own)
                made = results if isinstance(step.results, tuple) else [results] if step.results else []
                outcomes.append([*made, *(own[block] for block in step.writes)])
            if not same_bits(*outcomes):
                return False
        return True
    return False


def _sample(block: Tensor, starts: random.Random) -> Tensor:
    """Return all of a block's memory: random if it holds floats. Indices stay, but none marks a row as ignored."""
    whole = torch.empty(0, dtype=block.dtype).set_(block.untyped_storage())
    if block.is_floating_point():
        samples = torch.from_numpy(np.roll(_samples(), starts.randrange(_SAMPLED_VALUES))).to(block.dtype)
        repeated = torch.empty(-(-len(whole) // _SAMPLED_VALUES), _SAMPLED_VALUES, dtype=block.dtype)
        return repeated.copy_(samples).view(-1)[: len(whole)] if len(repeated) > 1 else samples[: len(whole)].clone()
    return whole.clamp(min=0) if block.dtype == torch.int64 else whole


@functools.cache
def _samples() -> np.ndarray:
    values = np.random.default_rng(0).uniform(-1, 1, _SAMPLED_VALUES)
    return np.where(abs(values) < _ZEROED, values * 0, values.clip(-_TIED, _TIED))


def _laid_out(way: Way, expected: Any, *args: Any, **kwargs: Any) -> Any:
    results = way(*args, **kwargs)
    if isinstance(expected, tuple):
        return tuple(view and lying_as(view, result) for view, result in zip(expected, results, strict=True))
    return expected and lying_as(expected, results)


def lying_as(view: View, tensor: Tensor) -> Tensor:
    if tensor.dtype != view.dtype:
        raise TypeError(f"{tensor.dtype} is not {view.dtype}")
    if tensor.shape != view.shape:
        tensor = tensor.reshape(view.shape)
    axes = zip(view.shape, tensor.stride(), view.strides, strict=True)
    is_in_place = all(size == 1 or ours == theirs for size, ours, theirs in axes) and not tensor.storage_offset()
    return tensor if is_in_place else view.empty().copy_(tensor)


def _one_by_one(function: Way, count: int, expected: Any, may_copy: bool, *args: Any, **kwargs: Any) -> Any:
    def each(value: Any) -> Sequence[Any]:
        if isinstance(value, Tensor):
            return (_aligned(value) if may_copy else value).unbind()
        if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
            return list(zip(*map(each, value), strict=True))
        return value.each if isinstance(value, Numbers) else [value] * count

    calls = zip(*map(each, [*args, *kwargs.values()]), strict=True)
    results = [function(*own[: len(args)], **dict(zip(kwargs, own[len(args) :], strict=True))) for own in calls]
    if isinstance(expected, tuple):
        return tuple(
            view and _joined(view, own) for view, own in zip(expected, zip(*results, strict=True), strict=True)
        )
    return expected and _joined(expected, results)


def _aligned(tensor: Tensor) -> Tensor:
    """A member alone has memory that is aligned, and a matrix product's bits may depend on that."""
    count, span, unit = len(tensor), tensor.stride(0), _ALIGNMENT_BYTES // tensor.itemsize
    if count == 1 or span % unit == 0 or tensor.ndim == 1 or not tensor.is_floating_point():
        return tensor
    padded = functional.pad(tensor.as_strided((count, span), (span, 1), 0), (0, -span % unit))
    return padded.as_strided(tensor.shape, (padded.stride(0), *tensor.stride()[1:]), tensor.storage_offset())


def _joined(view: View, members: Sequence[Tensor]) -> Tensor:
    if len(members) == 1:
        return lying_as(view, members[0].unsqueeze(0))
    if members[0].is_contiguous():
        return lying_as(view, torch.stack(list(members)))
    joined = view.empty()
    private_api.foreach_copy(joined.unbind(), members)
    return joined
