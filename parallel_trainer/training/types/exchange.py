"""How a shard asks for what only the whole batch knows: it hands in its own part, and waits for the answer."""

import itertools
from collections.abc import Callable, Generator
from typing import Any, Literal, NamedTuple, TypeVar

_Result = TypeVar("_Result")

Kind = Literal["moments", "gradient sums", "sum", "terms", "loss", "lost"]


class Call(NamedTuple):
    """Of a BatchNorm layer."""

    layer: int
    is_tracked: bool  # it moves the running statistics


class Request(NamedTuple):
    """At each exchange, the shards of a batch must agree in `kind` and `call`."""

    kind: Kind
    call: Call | None
    own: Any  # plain data that follows from the shard's shapes, such as a count
    values: list[Any]  # tensors within a process, and arrays between two


Answer = list[Any]
"""For each of a request's values, one of the same shape, or None. For "terms" it is plain data."""

Exchange = Callable[[Request], Answer]

Steps = Generator[Request, Answer, _Result]
"""A shard's computation, which is suspended at each exchange."""


class Turn(NamedTuple):
    """Marks a shard whose batch is computed in turns, each of which takes every shard to its next exchange."""

    ticket: int  # the same in all turns of a round, and never again
    number: int  # from 0
    answer: Answer | None  # to its last request. None in the first turn, and after the batch's last


def result_of(steps: Steps[_Result]) -> _Result | None:
    """Return what a computation gives, or None if it makes a request."""
    try:
        next(steps)
    except StopIteration as end:
        result: _Result = end.value
        return result
    steps.close()
    return None


def answered(steps: Steps[_Result], answers: list[Answer], requests: list[Request]) -> Steps[_Result]:
    """Give a computation these `answers`, and pass on its later requests. Both lists gain what is new to them."""
    answer: Any = None
    try:
        for turn in itertools.count():
            requests.append(steps.send(answer))
            if turn == len(answers):
                answers.append((yield requests[-1]))
            answer = answers[turn]
    except StopIteration as end:
        result: _Result = end.value
    finally:
        steps.close()
    return result
