"""The trials of a sweep: the points of `grid`, crossed with the draws of `search`; and the rungs of `pruning`."""

import itertools
import math
import random
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from parallel_trainer.config.schema import ANY_EPOCHS
from parallel_trainer.config.sections import Named, Section

MAX_TRIALS = 10_000
_FIRST_RUNG_IN = 9  # parts of the epochs. Any sooner, a slow start looks like a poor trial

# Trials are compared on the same folds, and these sections govern the run as a whole.
_SHARED_BY_TRIALS = ("split", "data.groups", "evaluation.rank_by", "callbacks", "checkpoint", "workers", "logging")

Points = list[dict[str, Any]]
"""The settings of each trial, by their dotted keys."""

Choices = Annotated[list[Any], Field(min_length=1)]
_PAIR = Field(min_length=2, max_length=2)


class Distribution(Section):
    uniform: Annotated[list[float], _PAIR] | None = Field(None, description="`[low, high]`.")
    log_uniform: Annotated[list[float], _PAIR] | None = Field(None, description="`[low, high]`, above 0.")
    integer: Annotated[list[int], _PAIR] | None = Field(None, description="`[low, high]`, both included.")
    choice: Choices | None = Field(None, description="A list of values.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise ValueError("give exactly one of uniform, log_uniform, integer and choice.")
        bounds = self.uniform or self.log_uniform or self.integer
        if bounds and bounds[0] >= bounds[1]:
            raise ValueError(f"the bounds {bounds} must be [low, high], with low below high.")
        if self.log_uniform and self.log_uniform[0] <= 0:
            raise ValueError("log_uniform needs bounds above 0.")
        return self

    def quantile(self, share: float) -> Any:
        """Map a number in [0, 1) to a value."""
        if self.choice:
            return self.choice[int(share * len(self.choice))]
        if self.integer:
            return self.integer[0] + int(share * (self.integer[1] - self.integer[0] + 1))
        low, high = self.uniform or self.log_uniform or []
        return self.rounded(low + share * (high - low) if self.uniform else low * (high / low) ** share)

    def rounded(self, value: float) -> float:
        """Reals keep four digits, so that they can be typed again."""
        low, high = self.uniform or self.log_uniform or []
        return min(max(float(f"{value:.4g}"), low), high)


class Search(Section):
    method: Literal["random", "tpe"] = Field(
        "random", description="`random` draws, or Optuna's `tpe`, which learns from the scores so far."
    )
    trials: int = Field(10, ge=1, le=MAX_TRIALS, description="The number of draws.")
    wave: int = Field(8, ge=1, description="For `tpe`: the draws that are proposed and trained together.")
    seed: int = Field(0, ge=0, description="Seeds the draws alone.")
    space: dict[str, Distribution] = Field(min_length=1, description="A distribution for each config key.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.method == "random" and "wave" in self.model_fields_set:
            raise ValueError("wave has no effect on random draws. Remove it, or set search.method to tpe.")
        return self

    def draw(self, index: int) -> dict[str, Any]:
        # random() after a string seed is the one stream that Python promises never to change.
        return {
            key: distribution.quantile(random.Random(f"{self.seed}/{index}/{key}").random())
            for key, distribution in sorted(self.space.items())
        }


class Pruning(Named):
    name: Literal["halving"] = Field(description="Successive `halving`: only the best trials pass each rung.")
    factor: int = Field(3, ge=2, description="One in this many passes a rung, and the next is this many times as late.")
    min_epochs: int | None = Field(
        None, ge=1, description="The epoch of the first rung. Default: a ninth of the epochs, or 1 for a `fit`."
    )

    def rungs(self, epochs: int, every: int) -> list[int]:
        """Return the epochs before the last at which trials are ranked, each put off to one that is evaluated."""
        first = self.min_epochs or (1 if epochs == ANY_EPOCHS else -(-epochs // _FIRST_RUNG_IN))
        due = (first * self.factor**power for power in range(epochs.bit_length()))
        evaluated = {-(-epoch // every) * every for epoch in due}
        return sorted(rung for rung in evaluated if rung < epochs)

    def survivors(self, count: int) -> int:
        return -(-count // self.factor)


class Sweep(Section):
    """The keys of a config that make several trials of it."""

    grid: dict[str, Choices] = Field({}, description="A list of values for each config key, such as `seed`.")
    search: Search | None = None
    pruning: Pruning | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        searched = list(self.search.space) if self.search else []
        for key in [*self.grid, *searched]:
            if any(f"{key}.".startswith(f"{shared}.") for shared in _SHARED_BY_TRIALS):
                raise ValueError(f"{key} cannot vary: all trials share it. Run one sweep for each value.")
            if key in self.grid and key in searched:
                raise ValueError(f"{key} is in both grid and search. Remove one.")
        for key, values in self.grid.items():
            if len({repr(value) for value in values}) < len(values):
                raise ValueError(f"grid.{key} lists a value twice. Remove one.")
        if self.count > MAX_TRIALS:
            raise ValueError(f"the sweep has {self.count:,} trials, and the limit is {MAX_TRIALS:,}. Split it up.")
        if self.pruning:
            self._check_pruning([*self.grid, *searched])
        return self

    def _check_pruning(self, varied: list[str]) -> None:
        together = min(self.tpe.wave, self.tpe.trials) if self.tpe else self.search.trials if self.search else 1
        if together * math.prod(len(values) for key, values in self.grid.items() if key != "seed") < 2:
            raise ValueError(
                "pruning ranks trials that train together and differ in more than their seed, and there is only one. "
                "Add a grid, or raise search.trials and search.wave."
            )
        if fixed := [key for key in varied if key in ("evaluation", "evaluation.every")]:
            raise ValueError(f"pruning scores all trials after the same epochs, so {fixed[0]} cannot vary. Fix it.")

    @property
    def tpe(self) -> Search | None:
        return self.search if self.search and self.search.method == "tpe" else None

    @property
    def is_adaptive(self) -> bool:
        """Whether scores decide what is trained."""
        return bool(self.pruning or self.tpe)

    @property
    def grid_size(self) -> int:
        return math.prod(map(len, self.grid.values()))

    @property
    def count(self) -> int:
        """The number of trials that are ranked."""
        return self.grid_size * (self.search.trials if self.search else 1)

    def points(self) -> Points:
        """Return each trial's settings; with TPE, only those of the first draw, since the run proposes the rest."""
        return self.random_points()[: self.grid_size if self.tpe else None]

    def random_points(self) -> Points:
        return self.crossed([self.search.draw(index) for index in range(self.search.trials)] if self.search else [{}])

    def crossed(self, draws: list[dict[str, Any]]) -> Points:
        """Cross draws with the grid. Keys are sorted, so their order in the file does not number trials."""
        keys = sorted(self.grid, key=lambda key: (key == "seed", key))
        grid = [dict(zip(keys, values, strict=True)) for values in itertools.product(*(self.grid[k] for k in keys))]
        return [{**draw, **point} for draw in draws for point in grid]

    def extreme_points(self) -> Points:
        """Return the first trial with each choice and each bound that TPE could propose."""
        if not self.tpe:
            return []
        first = self.points()[0]
        ends = {key: d.choice or d.uniform or d.log_uniform or d.integer or [] for key, d in self.tpe.space.items()}
        return [first | {key: value} for key, values in ends.items() for value in values]
