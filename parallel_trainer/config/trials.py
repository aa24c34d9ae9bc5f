"""The trials of a sweep: the points of `grid`, crossed with the seeded draws of `search`."""

import itertools
import math
import random
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from parallel_trainer.config.sections import Section

MAX_TRIALS = 10_000

# Trials are compared on the same folds, and these sections govern the run as a whole.
_SHARED_BY_TRIALS = ("split", "data.groups", "evaluation.rank_by", "callbacks", "checkpoint", "workers", "logging")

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
        """Map a number in [0, 1) to a value. Reals keep four digits, so that they can be typed again."""
        if self.choice:
            return self.choice[int(share * len(self.choice))]
        if self.integer:
            return self.integer[0] + int(share * (self.integer[1] - self.integer[0] + 1))
        low, high = self.uniform or self.log_uniform or []
        value = low + share * (high - low) if self.uniform else low * (high / low) ** share
        return min(max(float(f"{value:.4g}"), low), high)


class Search(Section):
    trials: int = Field(10, ge=1, le=MAX_TRIALS, description="The number of random draws.")
    seed: int = Field(0, ge=0, description="Seeds the draws alone.")
    space: dict[str, Distribution] = Field(min_length=1, description="A distribution for each config key.")

    def draw(self, index: int) -> dict[str, Any]:
        # random() after a string seed is the one stream that Python promises never to change.
        return {
            key: distribution.quantile(random.Random(f"{self.seed}/{index}/{key}").random())
            for key, distribution in sorted(self.space.items())
        }


class Sweep(Section):
    """The keys of a config that make several trials of it."""

    grid: dict[str, Choices] = Field({}, description="A list of values for each config key, such as `seed`.")
    search: Search | None = None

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
        count = math.prod(map(len, self.grid.values())) * (self.search.trials if self.search else 1)
        if count > MAX_TRIALS:
            raise ValueError(f"the sweep has {count:,} trials, and the limit is {MAX_TRIALS:,}. Split it up.")
        return self

    def points(self) -> list[dict[str, Any]]:
        """Return each trial's settings. Keys are sorted, so their order in the file does not number trials."""
        keys = sorted(self.grid, key=lambda key: (key == "seed", key))
        grid = [dict(zip(keys, values, strict=True)) for values in itertools.product(*(self.grid[k] for k in keys))]
        draws = [self.search.draw(index) for index in range(self.search.trials)] if self.search else [{}]
        return [{**draw, **point} for draw in draws for point in grid]
