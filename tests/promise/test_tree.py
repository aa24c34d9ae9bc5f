import itertools
from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from parallel_trainer.runtime.arrays import cuts
from parallel_trainer.support.seeds import Purpose, entropy, generator_for
from parallel_trainer.training.types.reduction import add_siblings


@dataclass
class Node:
    start: int
    stop: int
    sum: str


def add(left, right):
    return Node(left.start, right.stop, f"({left.sum}+{right.sum})")


def leaves(start, stop):
    return [Node(at, at + 1, str(at)) for at in range(start, stop)]


def level_by_level(nodes):
    while len(nodes) > 1:
        nodes = [add(*nodes[at : at + 2]) if at + 1 < len(nodes) else nodes[at] for at in range(0, len(nodes), 2)]
    return nodes


def test_an_odd_last_node_moves_up_unchanged():
    assert add_siblings(leaves(0, 7), 7, add) == [Node(0, 7, "(((0+1)+(2+3))+((4+5)+6))")]


@given(st.integers(1, 70), st.sets(st.integers(1, 69)))
def test_the_additions_are_the_same_wherever_the_shards_are_cut(count, places):
    bounds = [0, *sorted(place for place in places if place < count), count]
    handed_in = [node for run in itertools.pairwise(bounds) for node in add_siblings(leaves(*run), count, add)]
    assert add_siblings(handed_in, count, add) == level_by_level(leaves(0, count))


@given(st.integers(1, 200), st.integers(1, 40))
def test_cuts_cover_every_row_and_leave_none_alone(rows, size):
    sizes = [stop - start for start, stop in itertools.pairwise(cuts(rows, size))]
    assert sum(sizes) == rows
    assert set(sizes[:-1]) <= {size}
    assert sizes[-1] <= size + (size > 1)
    assert sizes[-1] > 1 or 1 in (rows, size)


def test_addresses_do_not_collide_as_sums_or_concatenations_would():
    places = [(1, 1, 2), (2, 1, 1), (1, 2, 1), (1, 12), (11, 2), (2**32 + 1, 1, 2)]
    assert len({entropy(seed, Purpose.SHUFFLE, *place) % 2**32 for seed, *place in places}) == len(places)


def test_a_pinned_shuffle():
    """If this moves, so do everyone's published numbers."""
    assert generator_for(1, Purpose.SHUFFLE, 3, 0, 1).permutation(8).tolist() == [1, 3, 6, 5, 7, 0, 4, 2]
