"""What a Dataset or a transform draws depends on its address alone, wherever it keeps its generators."""

import functools
import random
import runpy
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from parallel_trainer.runtime.reseeding import Reseeder

GLOBAL = np.random.default_rng()


def from_a_global():
    return GLOBAL.random()


def through_a_function():
    return [from_a_global() for _ in range(2)]


def in_a_closure():
    generator = random.Random()
    return lambda: generator.random()


def in_a_long_list():
    generators = [np.random.default_rng() for _ in range(3000)]
    return lambda: [generator.random() for generator in generators]


def far_down():
    holder = np.random.RandomState()
    for _ in range(3000):
        holder = SimpleNamespace(inner=holder)

    def draw():
        found = holder
        while isinstance(found, SimpleNamespace):
            found = found.inner
        return found.random()

    return draw


class Slotted:
    __slots__ = ("generators",)

    def __init__(self):
        self.generators = deque([torch.Generator()])

    def __call__(self):
        return torch.rand(1, generator=self.generators[0]).item()


class Base:
    shared = random.Random()

    @property
    def noise(self):
        return self.shared.random(), from_a_global()


class Inheriting(Base):
    def __call__(self):
        return self.noise


def in_an_array():
    generators = np.array([random.Random()], object)
    return lambda: generators[0].random()


PARTS = {
    "a function that another calls": lambda: through_a_function,
    "a closure": in_a_closure,
    "a long list": in_a_long_list,
    "a deep chain": far_down,
    "slots and a deque": Slotted,
    "a base class and a property": Inheriting,
    "an array of objects": in_an_array,
    "a default argument": lambda: lambda generator=random.Random(): generator.random(),  # noqa: B008
    "NumPy's bound method": lambda: np.random.default_rng().random,
    "Python's bound method": lambda: random.Random().random,
    "a partial": lambda: functools.partial(torch.rand, (), generator=torch.Generator()),
}


@pytest.mark.parametrize("place", PARTS)
def test_a_generator_is_seeded_wherever_it_lies(place):
    def draw(part, seed):
        Reseeder(part).reseed(seed)
        return part()

    one, another = PARTS[place](), PARTS[place]()
    first = draw(one, 1)
    assert first != draw(one, 2)
    assert first == draw(one, 1) == draw(another, 1)


def test_each_generator_has_a_seed_of_its_own():
    part = in_a_long_list()
    Reseeder(part).reseed(1)
    assert len(set(part())) == 3000


def test_generators_in_attributes_keep_their_seeds_whatever_else_is_found(tmp_path):
    """The digest of a Dataset's items depends on these seeds, and on the global generators being left alone."""
    (tmp_path / "part.py").write_text(
        "from random import Random, choice, random\n"
        "SPARE = Random()\n"
        "class Part:\n"
        "    def __init__(self): self.deep, self.near = [[Random()]], Random()\n"
        "    def other(self): return SPARE, choice, random\n"
    )
    part, state = runpy.run_path(tmp_path / "part.py")["Part"](), random.getstate()
    Reseeder(part).reseed(7)
    assert part.near.getstate() == random.Random(7).getstate()
    assert part.deep[0][0].getstate() == random.Random(7 + 0x9E3779B9).getstate()
    assert part.other()[0].getstate() == random.Random((7 + 2 * 0x9E3779B9) % 2**32).getstate()
    assert random.getstate() == state


ROWS = """
import numpy as np
import helper

class Rows:
    def __init__(self):
        self.own = [np.random.default_rng() for _ in range(len(self))]

    def __len__(self):
        return 96

    def __getitem__(self, row):
        return self.own[row].normal(size=6) + self.noise(), row % 3

    def noise(self):
        return helper.GENERATOR.normal(size=6)

class Late(Rows):
    generator = None

    def noise(self):
        self.generator = self.generator or np.random.default_rng(0)
        return self.generator.normal(size=6)

def unseeded(inputs, target):
    return inputs + np.random.default_rng().normal(), target
"""


@pytest.fixture
def lab(lab):
    lab.write("rows.py", ROWS)
    lab.write("helper.py", "import numpy as np\nGENERATOR = np.random.default_rng()\n")
    return lab


def test_many_generators_and_another_modules_give_the_same_bits_on_any_number_of_workers(lab):
    lab.config({"data": {"dataset": "rows.py:Rows"}})
    assert lab.train(threads=3).bits() == lab.train(threads=1).bits()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data": {"dataset": "rows.py:Late"}}, "The Dataset gave two different items"),
        ({"data.transform": "rows.py:unseeded"}, "data.transform gave two different results"),
    ],
)
def test_a_generator_that_cannot_be_seeded_is_refused_before_training(lab, settings, cause):
    lab.config(settings)
    assert cause in lab.refusal(out="run")
    assert not list(lab.path.glob("run/*/*/history.jsonl"))
