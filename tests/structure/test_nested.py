"""The walk over nested values."""

import operator
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

from parallel_trainer.support.nested import as_dicts, from_dicts, leaves, map_leaves

Pair = namedtuple("Pair", "left right")


@dataclass
class Output:
    logits: int
    note: str


def test_mapping_keeps_the_form_and_pairs_up_leaves():
    value = OrderedDict(a=[1, (2, None)], b=Pair(3, {"c": 4}))
    doubled = map_leaves(operator.add, value, value)
    assert doubled == {"a": [2, (4, None)], "b": (6, {"c": 8})}
    assert type(doubled["b"]) is Pair
    assert map_leaves(str, value["a"], is_leaf=lambda item: type(item) is tuple) == ["1", "(2, None)"]


def test_leaves_have_paths():
    assert list(leaves({"a": [1, None], "b": Pair(2, 3)}, "x")) == [("x/a/0", 1), ("x/b/left", 2), ("x/b/right", 3)]


def test_dicts_drop_what_cannot_be_stored_and_give_tuples_back():
    stored = as_dicts(lambda item: item if type(item) is int else None, (Output(1, "text"), [2, 3]))
    assert stored == {"0": {"logits": 1}, "1": {"0": 2, "1": 3}}
    assert from_dicts(operator.neg, stored) == ({"logits": -1}, (-2, -3))
