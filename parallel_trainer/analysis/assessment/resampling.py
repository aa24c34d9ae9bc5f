"""The bootstrap: the same seeded resamples of rows, or of whole groups, for everything that is scored."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import stats

from parallel_trainer.analysis.assessment.scorers import Scorer
from parallel_trainer.inference.held_out import Predicted
from parallel_trainer.interface.assessment import Estimate, Estimates
from parallel_trainer.objectives.counts import mean_of_defined

Samples = dict[str, np.ndarray]
"""Each figure's value in each resample."""

_MOST_RESAMPLES, _FEWEST_RESAMPLES = 1000, 200
_MOST_WORK = 2 * 10**8  # values times resamples, past which there are fewer resamples
_BLOCK_VALUES = 2**21
_LEVEL = 0.95


class Resampler:
    """`groups` has a label for each of `rows`, which are all that are ever held out. `values` sizes the work."""

    def __init__(self, rows: np.ndarray, groups: np.ndarray | None, values: int) -> None:
        units = np.arange(len(rows)) if groups is None else np.unique(groups, return_inverse=True)[1]
        self.units = int(units.max()) + 1
        self.count = int(np.clip(_MOST_WORK // values, _FEWEST_RESAMPLES, _MOST_RESAMPLES))
        self._unit_of = np.zeros(rows.max() + 1, np.int64)
        self._unit_of[rows] = units

    def draws(self, most: int) -> Iterator[np.ndarray]:
        """Yield how often each unit is drawn, as (units, resamples), for up to `most` resamples at a time."""
        generator = np.random.default_rng(0)
        for first in range(0, self.count, most):
            each = (generator.integers(self.units, size=self.units) for _ in range(min(most, self.count - first)))
            yield np.stack([np.bincount(drawn, minlength=self.units) for drawn in each], axis=1).astype(np.float64)

    def samples(self, passes: Sequence[Predicted], scorers: Sequence[Scorer], *, left_out: bool = False) -> Samples:
        """Return the mean over the passes, on the units that each resample draws, or on those that it leaves out."""
        most = max(1, _BLOCK_VALUES // max(self.units, *map(size_of, passes)))
        blocks = [
            _mean_samples([score(draws[self._unit_of[own.rows]]) for own, score in zip(passes, scorers, strict=True)])
            for draws in ((block == 0) * 1.0 if left_out else block for block in self.draws(most))
        ]
        sizes, names = [min(most, self.count - first) for first in range(0, self.count, most)], _names(blocks)
        return {
            name: np.concatenate(
                [own.get(name, np.full(size, np.nan)) for own, size in zip(blocks, sizes, strict=True)]
            )
            for name in names
        }

    def estimates(self, passes: Sequence[Predicted], make: Callable[[Predicted], Scorer]) -> Estimates:
        scorers = list(map(make, passes))
        samples, units = self.samples(passes, scorers), len(np.unique(self._unit_of[passes[0].rows]))
        return {name: estimate(value, samples.get(name), units) for name, value in values_of(passes, scorers).items()}


def values_of(passes: Sequence[Predicted], scorers: Sequence[Scorer]) -> dict[str, float]:
    """Return the figures on the rows as they are."""
    found = _mean_samples([score(np.ones((len(own.rows), 1))) for own, score in zip(passes, scorers, strict=True)])
    return {name: float(values[0]) for name, values in found.items()}


def estimate(value: float, samples: np.ndarray | None, units: int) -> Estimate:
    """Percentiles are too narrow for few units, so they are widened as Student's t would (Hesterberg, 2015)."""
    if not math.isfinite(value):
        return Estimate(None)
    if samples is None or units < 2 or np.isfinite(samples).mean() < 0.5:
        return Estimate(value)
    tail = stats.norm.cdf(-math.sqrt(units / (units - 1)) * stats.t.ppf((1 + _LEVEL) / 2, units - 1))
    return Estimate(value, *np.quantile(samples[np.isfinite(samples)], [tail, 1 - tail]).tolist())


def size_of(predicted: Predicted) -> int:
    return len(predicted.rows if predicted.case_rows is None else predicted.case_rows)


def _names(each: Sequence[Samples]) -> list[str]:
    return list(dict.fromkeys(name for own in each for name in own))


def _mean_samples(each: Sequence[Samples]) -> Samples:
    return {name: mean_of_defined(np.array([own[name] for own in each if name in own])) for name in _names(each)}
