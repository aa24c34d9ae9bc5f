"""The traces of a stack's members. Those whose Python state is alike are one variant, and share its traces.

Variants can share a stack if their traces differ only in plain numbers, such as the rate of dropout.
"""

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from parallel_trainer.training.gradients.runner import ShardRunner
from parallel_trainer.training.gradients.trace.memory import new_scratch, optimised
from parallel_trainer.training.gradients.trace.program import (
    NotTraceable,
    compile_trace,
    run_alone,
    same_bits,
    views_in,
)
from parallel_trainer.training.gradients.trace.python_state import PythonState
from parallel_trainer.training.gradients.trace.shard_trace import ShardTrace, described, roots_of, trace_shard
from parallel_trainer.training.gradients.trace.tracer import memory_of
from parallel_trainer.training.loop.train import Member
from parallel_trainer.training.passes.shard import joins_batch_norm
from parallel_trainer.training.stacks.batching import parts_of, without_numbers
from parallel_trainer.training.types.exchange import Turn
from parallel_trainer.training.types.reduction import Vectors
from parallel_trainer.training.types.shards import Batch, Clock

_MOST_KEPT = 256

Size = tuple[int, bool]
"""A shard's rows, and whether its batch is cut."""


class Shape:
    """What is known of one variant's shards of one size."""

    def __init__(self, traced: ShardTrace, state: PythonState, signature: Hashable, scratch: Tensor) -> None:
        self.traced, self.parts, self.signature = traced, parts_of(traced), signature
        self.noise = compile_trace(optimised(self.parts.noise, scratch))
        self.constants = run_alone(compile_trace(self.parts.constants)())
        self.nbytes = sum(view.nbytes for view in views_in([step.results for step in traced.trace.steps]))
        steps, self.numbers = without_numbers(self.parts.main.steps)
        self.form = repr((replace(self.parts.main, steps=steps), traced.form, traced.weights))
        """What variants must share."""
        places = {memory_of(tensor): at for at, tensor in enumerate(state.tensors)}
        self._places = {block: places.get(memory_of(tensor)) for block, tensor in traced.trace.outside.items()}

    def fixed_inputs(self, state: PythonState) -> list[Tensor]:
        """Return the constants, and a member's own buffers."""
        outside = self.traced.trace.outside
        own = {block: outside[block] if at is None else state.tensors[at] for block, at in self._places.items()}
        return [*self.constants, *(span.onto(own[span.block]) for span in self.parts.spans)]


Variant = dict[Size, Shape]


@dataclass
class _Family:
    """The variants of one stack key."""

    watched: PythonState | None = None  # which knows the code that they run
    variants: dict[Hashable, Variant] = field(default_factory=dict)  # by their description


class KeptTraces:
    """What the stacks of one experiment leave to later ones in their process, such as those of a search's next rung."""

    def __init__(self) -> None:
        self.scratch = new_scratch()
        self._families: dict[Hashable, _Family] = {}

    def family(self, key: Hashable) -> _Family:
        if sum(len(family.variants) for family in self._families.values()) > _MOST_KEPT:
            self._families = {}
        return self._families.setdefault(key, _Family())


class Variants:
    """Of the members of one stack, whose configs share `key`. Raises `NotTraceable`."""

    def __init__(self, first: Member, key: Hashable, kept: KeptTraces) -> None:
        if hasattr(first.state.flat_model.module, "set_epoch"):
            raise NotTraceable("it has set_epoch")
        self.scratch, self._family, self._leader = kept.scratch, kept.family(key), first
        self.runner_of = functools.cache(_eager_runner)
        self.states = {first: _state_of(first, self._family.watched)}
        # Only a trace shows which code runs, and so what the state consists of.
        traced = {} if self._family.watched else dict([self._trace(first, 0)])
        self._family.watched = self.states[first]
        self._variants = {first: self._variant_of(first)}
        self._variants[first] |= traced
        self.first_shape = self._first_shape(first)
        self._first_values = [tensor.detach().clone() for tensor in self.states[first].tensors]

    def add(self, member: Member) -> bool:
        """Return whether it fits the first."""
        leader = self.states[self._leader]
        # Models that lie side by side share their module's variables, which each of them alone would have set.
        if not (leader.is_unchanged() and same_bits(leader.tensors, self._first_values)):
            now = PythonState(roots_of(self._leader.fold.trial, self._leader.state.flat_model), leader)
            if now.description != leader.description or not same_bits(now.tensors, self._first_values):
                raise NotTraceable("building a model changes a variable that it reads")
        self.states[member] = _state_of(member, leader)
        self._variants[member] = self._variant_of(member)
        if self._variants[member] is self._variants[self._leader]:
            return True
        return self._first_shape(member).form == self.first_shape.form

    def is_unchanged(self, member: Member) -> bool:
        _set_up(member)
        return self.states[member].is_unchanged()

    def shapes(self, members: Sequence[Member], cuts: list[int], position: int) -> list[Shape]:
        """Return each member's for a shard of its next batch, which has these `cuts`."""
        size = cuts[position + 1] - cuts[position], len(cuts) > 2
        for member in members:
            if size not in self._variants[member]:
                self._variants[member][size] = self._trace(member, position)[1]
        return [self._variants[member][size] for member in members]

    def _first_shape(self, member: Member) -> Shape:
        return self.shapes([member], [0, *itertools.accumulate(len(own.rows) for own in next_batch(member))], 0)[0]

    def _variant_of(self, member: Member) -> Variant:
        return self._family.variants.setdefault(tuple(self.states[member].description), {})

    def _trace(self, member: Member, position: int) -> tuple[Size, Shape]:
        flat_model, shard, state = member.state.flat_model, next_batch(member)[position], self.states[member]
        if joins_batch_norm(member.fold, flat_model):
            shard = shard.in_turn(Turn(0, 0, None))
        known, given = len(state.code.entered), self.runner_of(member).given(shard)
        try:
            traced = trace_shard(member.fold, flat_model, state, shard, given)
        finally:
            has_run_more = self._family.watched is not None and len(state.code.entered) > known
            if has_run_more:  # the variants were not told apart by what that code reads
                self._family.watched, self._family.variants = None, {}
        if has_run_more:
            raise NotTraceable("it runs other code for a shorter shard, or for other arguments")
        _check_stackable(traced, member)
        return (len(shard.rows), shard.shards_in_batch > 1), Shape(traced, state, described(given)[0], self.scratch)


def next_batch(member: Member) -> Batch:
    """Return a member's next batch or, at the end of an epoch, the first of that epoch."""
    progress, fold = member.state.progress, member.fold
    return next(fold.rounds(progress.epoch + 1, progress.batch % fold.batches_per_epoch, member.epochs_run))[0]


def _state_of(member: Member, watched: PythonState | None) -> PythonState:
    _set_up(member)
    return PythonState(roots_of(member.fold.trial, member.state.flat_model), watched)


def _set_up(member: Member) -> None:
    member.state.flat_model.buffers.reset()
    member.state.flat_model.set_mode(True)


def _eager_runner(member: Member) -> ShardRunner:
    flat_model, fold = member.state.flat_model, replace(member.fold, tracing="never")
    return ShardRunner(fold, flat_model, Vectors(flat_model.layout), lambda shard: None, Clock())


def _check_stackable(traced: ShardTrace, member: Member) -> None:
    trace, layers = traced.trace, member.state.flat_model.batch_norms.layers
    if len(traced.masks) != 1 or not any(traced.masks.values()):
        raise NotTraceable("its loss has terms with weights of their own")
    running = [buffer for layer in layers if layer.training for buffer in layer.buffers()]
    for view in (view for step in trace.steps for view in step.reads if view.block in trace.outside):
        start = view.onto(trace.outside[view.block]).data_ptr()
        if any(0 <= start - buffer.data_ptr() < buffer.nbytes for buffer in running):
            raise NotTraceable("it reads BatchNorm's running statistics while they change")
