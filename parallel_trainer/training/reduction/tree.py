"""The fixed tree in which shards are added.

Neighbours are added (0+1, 2+3, …) level by level, and an odd last node moves up unchanged:

        0   1   2   3   4
         \\ /     \\ /    |
         0:2     2:4    |
            \\   /       |
             0:4        |
                \\      /
                  0:5

Whoever holds a run of neighbouring nodes can add those that are siblings and pass the rest on. The additions
are the same, in the same order, wherever the run was cut.
"""

from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar


class Span(Protocol):
    start: int
    stop: int


Node = TypeVar("Node", bound=Span)


def add_siblings(nodes: Iterable[Node], leaves: int, add: Callable[[Node, Node], Node]) -> list[Node]:
    """Add what can be added of consecutive nodes, as they arrive; at most about 2·log₂(leaves) are held."""
    stack: list[Node] = []
    for node in nodes:
        while stack and _are_siblings(stack[-1], node, leaves):
            node = add(stack.pop(), node)
        stack.append(node)
    return stack


def _are_siblings(left: Span, right: Span, leaves: int) -> bool:
    width = left.stop - left.start
    return left.start % (2 * width) == 0 and right.stop == min(left.start + 2 * width, leaves)
