"""A trace: a list of operator calls on numbered blocks of memory, and the Python function that it compiles to.

Views are no steps: each use says how it sees its block. The function has a line for each step, and its text holds only
names that are made here.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from parallel_trainer import exact
from parallel_trainer.support import private_api
from parallel_trainer.training.types.exchange import Answer, Request, Steps


class NotTraceable(BaseException):
    """Says what prevents a trace. It passes through the user's code, whose `except Exception` must not catch it."""


def about_the_model(reason: str) -> str:
    """Spell out a reason that begins with "it" or "its", which stand for the model with its loss."""
    return re.sub(r"^its?\b", lambda found: "the model's" if found[0] == "its" else "the model", reason)


@dataclass(frozen=True, slots=True)
class View:
    block: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, block: int, tensor: Tensor) -> Self:
        return cls(block, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @property
    def extent(self) -> int:
        """The number of elements from its first to its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else last + 1

    @property
    def nbytes(self) -> int:
        return self.extent * self.dtype.itemsize

    @property
    def flat(self) -> "View":
        return replace(self, shape=(self.extent,), strides=(1,))

    @property
    def is_dense(self) -> bool:
        """Whether it has elements, and each between its first and its last is one of its own, once."""
        axes = sorted((stride, size) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1)
        return 0 not in self.shape and all(
            stride == math.prod(size for _, size in axes[:at]) for at, (stride, _) in enumerate(axes)
        )

    def onto(self, tensor: Tensor) -> Tensor:
        """Return this view of the memory that `tensor` lies in."""
        return torch.empty(0, dtype=self.dtype).set_(tensor.untyped_storage(), self.offset, self.shape, self.strides)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype)

    def allocation(self) -> "Step":
        return Step(torch.ops.aten.empty_strided.default, (self.shape, self.strides), {"dtype": self.dtype}, self)


@dataclass(frozen=True)
class Exchanging:
    """The function of a step at which a program waits for the other shards. Called, it makes up an answer."""

    request: Request  # without its values, which are the step's arguments

    def __call__(self, *values: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(value.new_full(value.shape, 0.75) if value.is_floating_point() else None for value in values)

    def of(self, *values: Tensor) -> Request:
        return Request(*self.request[:3], list(values))


def made_up(request: Request) -> Answer:
    return list(Exchanging(request)(*request.values))


@dataclass(frozen=True)
class Step:
    """`results` are the new blocks: one view, a tuple with a view or None for each result, or None."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: View | tuple[View | None, ...] | None = None
    writes: tuple[int, ...] = ()  # the blocks that it changes in place
    draws: bool = False  # from torch's generator

    @property
    def reads(self) -> list[View]:
        return list(views_in((self.args, tuple(self.kwargs.values()))))

    @property
    def exchanges(self) -> bool:
        return isinstance(self.function, Exchanging)

    @property
    def changes(self) -> set[int]:
        return {view.block for view in views_in(self.results)}.union(self.writes)


@dataclass(frozen=True)
class Trace:
    inputs: list[View]
    outside: dict[int, Tensor]  # a tensor in each block that outlives a run, such as the weights. None is written
    steps: list[Step]
    outputs: list[View]

    def new_blocks(self) -> Iterator[int]:
        """Yield numbers that no block has."""
        views = views_in([self.inputs, [step.results for step in self.steps]])
        return itertools.count(1 + max([0, *self.outside, *(view.block for view in views)]))

    def pruned(self) -> Self:
        """Leave out the steps that make what is never used. Those that draw, exchange or only check stay."""
        needed, kept = {view.block for view in self.outputs}, []
        for step in reversed(self.steps):
            if step.draws or step.exchanges or not step.changes or step.changes & needed:
                kept.append(step)
                needed.update(view.block for view in step.reads)
        return replace(self, steps=kept[::-1])


def views_in(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from views_in(item)


def with_views(value: Any, function: Callable[[View], Any]) -> Any:
    """Return arguments, with `function(view)` in place of each view."""
    if isinstance(value, View):
        return function(value)
    if isinstance(value, dict):
        return {key: with_views(item, function) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(with_views(item, function) for item in value)
    return value


def same_bits(ours: Iterable[Tensor | None], theirs: Iterable[Tensor | None]) -> bool:
    def bits(tensor: Tensor | None) -> tuple[Any, ...] | None:
        if tensor is None:
            return None
        flat = tensor.detach().clone(memory_format=torch.contiguous_format).view(-1)
        return tensor.dtype, flat.view(torch.uint8).numpy().tobytes()

    return list(map(bits, ours)) == list(map(bits, theirs))


Program = Callable[..., Steps[list[Tensor]]]

# These take an operator's arguments as they are, and parse them in a third of the time that the operator takes.
_BINDINGS = frozenset(
    """
    _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data add addcmul addmm all baddbmm
    batch_norm_update_stats bmm cat clamp_min div embedding empty_strided gather mm mul native_batch_norm
    native_layer_norm ne neg relu scatter_add sigmoid stack sub sum tanh
    """.split()
)
_METHODS = frozenset("add_ addcmul_ bernoulli_ copy_ div_ fill_ mul_ relu_ rsqrt_ scatter_add_ zero_".split())
_BELOW_AUTOGRAD = "\n with below_autograd():\n  pass"


def run_alone(steps: Steps[list[Tensor]]) -> list[Tensor]:
    """Run a program to its end, with made-up answers to any requests."""
    try:
        request = next(steps)
        while True:
            request = steps.send(made_up(request))
    except StopIteration as end:
        outputs: list[Tensor] = end.value
        return outputs


def with_exact_steps(trace: Trace) -> Trace:
    """In portable mode, have the steps call their rules, so that nothing need intercept them."""

    def changed(step: Step) -> Step:
        rule = exact.replacement(step.function, step.kwargs) if name_of(step.function) else None
        return replace(step, function=rule) if rule else step

    return replace(trace, steps=list(map(changed, trace.steps))) if exact.is_on() else trace


@contextmanager
def _unheard() -> Iterator[None]:
    with private_api.without_interception(), private_api.below_autograd():
        yield


def compile_trace(trace: Trace) -> Program:
    """The function takes tensors that lie as `trace.inputs` do. It frees each block after its last use."""
    names: dict[str, Any] = {"below_autograd": _unheard if exact.is_on() else private_api.below_autograd}
    trace = with_exact_steps(trace)
    held = {view.block: view for view in trace.inputs}

    def constant(value: Any) -> str:
        name = f"c{len(names)}"
        names[name] = value
        return name

    def spelt(value: Any) -> str:
        if not isinstance(value, View):
            return f"[{', '.join(map(spelt, value))}]" if any(views_in(value)) else constant(value)
        if value.block in trace.outside:
            return constant(value.onto(trace.outside[value.block]))
        return f"b{value.block}" + _seen_as(held[value.block], value)

    last_use = {view.block: at for at, step in enumerate(trace.steps) for view in step.reads}
    for block in [*trace.outside, *(view.block for view in trace.outputs)]:
        last_use.pop(block, None)
    lines = []
    for at, step in enumerate(trace.steps):
        arguments = [*map(spelt, step.args), *(f"{key}={spelt(value)}" for key, value in step.kwargs.items())]
        if isinstance(step.function, Exchanging):  # outside the context, which would leak into the other shards
            lines.append(
                f"\n [{_target(step.results)[:-2]}] = yield {constant(step.function.of)}({', '.join(arguments)})"
            )
            lines[-1] += _BELOW_AUTOGRAD
        else:
            lines.append(f"{_target(step.results)}{constant(fastest(step.function))}({', '.join(arguments)})")
        held |= {view.block: view for view in views_in(step.results)}
        lines += [f"del b{block}" for block in {view.block for view in step.reads} if last_use.get(block) == at]
    lines += [f"return [{', '.join(map(spelt, trace.outputs))}]", "yield  # so that every program is a generator"]
    head = f"def program({', '.join(f'b{view.block}' for view in trace.inputs)}):{_BELOW_AUTOGRAD}"
    exec(compile("\n  ".join([head, *lines]), "<trace>", "exec"), names)
    return names.pop("program")


@functools.lru_cache(maxsize=512)
def _fastest_form(operator: Any) -> Callable[..., Any]:
    name = name_of(operator)
    if name in _BINDINGS:
        return getattr(torch, name)
    return getattr(Tensor, name) if name in _METHODS else private_api.kernel_of(operator)


def fastest(function: Callable[..., Any]) -> Callable[..., Any]:
    return _fastest_form(function) if name_of(function) else function


def name_of(function: Callable[..., Any]) -> str:
    """Return an operator's name without its overload, such as "add_"; or nothing for any other function."""
    return getattr(getattr(function, "overloadpacket", None), "__name__", "")


def _seen_as(held: View, view: View) -> str:
    if view == held:
        return ""
    return f".as_strided({view.shape}, {view.strides}, {view.offset})"


def _target(results: View | tuple[View | None, ...] | None) -> str:
    if isinstance(results, View):
        return f"b{results.block} = "
    return "".join(f"b{view.block}, " if view else "_, " for view in results) + "= " if results else ""
