"""Has a trace's large matrix products use idle cores, wherever that gives the bits of one thread.

A math library shares a product among threads by its shapes alone. Mostly each thread gets whole elements of the result,
and then the order of their sums stays. Each product is tried on random numbers, and also timed.
"""

import functools
import inspect
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.support import private_api
from parallel_trainer.training.gradients.trace.program import Step, Trace, View, fastest, name_of, same_bits, with_views

_PRODUCTS = frozenset(["mm", "addmm", "bmm", "baddbmm"])
_WORK_OF_A_THREAD = 2**21  # multiply-adds
_FEWEST_RESULTS = 256  # fewer could agree by luck
_ALIGNMENT_ELEMENTS = 64
_TIMINGS = 3


def on_threads(trace: Trace, threads: int) -> tuple[Trace, int]:
    """Return too the most threads that any step uses."""
    with private_api.without_interception():  # in portable mode the steps call their rules themselves
        chosen = [_threads_for(step, threads) for step in trace.steps]
    steps = [
        replace(step, function=functools.partial(call_on, count, fastest(step.function))) if count > 1 else step
        for step, count in zip(trace.steps, chosen, strict=True)
    ]
    return replace(trace, steps=steps), max(chosen, default=1)


def call_on(threads: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    torch.set_num_threads(threads)
    try:
        return function(*args, **kwargs)
    finally:
        torch.set_num_threads(1)


def _threads_for(step: Step, most: int) -> int:
    if most == 1 or name_of(inspect.unwrap(step.function)) not in _PRODUCTS:
        return 1
    left, right = step.args[-2:]
    results = math.prod(left.shape[:-1]) * right.shape[-1]
    threads = min(most, results * left.shape[-1] // _WORK_OF_A_THREAD)
    if threads < 2 or results < _FEWEST_RESULTS:
        return 1
    generator = torch.Generator().manual_seed(0)
    args, kwargs = with_views((step.args, step.kwargs), functools.partial(_random, generator))
    outcomes, seconds = [], []
    for count in (1, threads):
        call = functools.partial(call_on, count, fastest(step.function), *args, **kwargs)
        outcomes.append(call().clone())
        seconds.append(min(_timed(call) for _ in range(_TIMINGS)))
    return threads if same_bits(outcomes[:1], outcomes[1:]) and seconds[1] < seconds[0] else 1


def _random(generator: torch.Generator, view: View) -> Tensor:
    view = replace(view, offset=view.offset % _ALIGNMENT_ELEMENTS)
    return view.onto(torch.empty(view.offset + view.extent, dtype=view.dtype).uniform_(-1, 1, generator=generator))


def _timed(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
