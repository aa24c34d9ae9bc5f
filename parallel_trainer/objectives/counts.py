"""Figures that follow from the counts of right and wrong decisions, for many weightings of the cases at once."""

from dataclasses import dataclass

import numpy as np

from parallel_trainer.objectives.scored_rows import ScoredRows

_ROUNDING = 1e-12  # what sums of weights that should cancel may leave, as a share


@dataclass(frozen=True)
class Counts:
    """Each array is (classes or labels, weightings). A figure for each class is NaN where it is undefined."""

    hits: np.ndarray
    true: np.ndarray
    decided: np.ndarray
    total: np.ndarray
    only: int | None  # of two classes, the positive one

    @property
    def sensitivity(self) -> np.ndarray:
        return share(self.hits, self.true)

    @property
    def specificity(self) -> np.ndarray:
        rest = 1 - share(self.decided - self.hits, self.total - self.true)
        return np.where(rest < _ROUNDING, 0, rest)

    @property
    def precision(self) -> np.ndarray:
        return share(self.hits, self.decided)

    @property
    def f1(self) -> np.ndarray:
        return share(2 * self.hits, self.true + self.decided)

    @property
    def mcc(self) -> np.ndarray:
        """Of all classes together. It is 0 if all cases are, or are taken to be, of one class."""
        total = self.total[0]
        spreads = [(total**2 - np.square(side).sum(0)).clip(min=0) for side in (self.true, self.decided)]
        covariance = self.hits.sum(0) * total - (self.true * self.decided).sum(0)
        return np.where(
            np.minimum(*spreads) > _ROUNDING * total**2, share(covariance, np.sqrt(np.multiply(*spreads))), 0
        )

    def overall(self, by_class: np.ndarray) -> np.ndarray:
        """Return the positive class's figure, or else the mean of those that are defined."""
        return by_class[self.only] if self.only is not None else mean_of_defined(by_class)


class Counter:
    """Counts the same decisions under any weights."""

    def __init__(self, scored: ScoredRows, decisions: np.ndarray | None = None) -> None:
        from scipy import sparse

        decided = scored.decisions if decisions is None else decisions
        self._only, cases = scored.positive if scored.is_binary else None, np.arange(len(decided))
        if scored.task == "multilabel":
            true, decided = scored.true_decisions, decided * scored.known
            self._tables = [sparse.csr_array(table.T * 1.0) for table in (true * decided, true, decided, scored.known)]
            return
        true, shape = scored.truth, (scored.estimates.shape[1], len(cases))
        entries = ((true == decided, true), (np.ones(len(cases)), true), (np.ones(len(cases)), decided))
        self._tables = [sparse.csr_array((values * 1.0, (rows, cases)), shape) for values, rows in entries]

    def __call__(self, weights: np.ndarray) -> Counts:
        """`weights` is (cases, weightings)."""
        hits, true, decided, *known = (table @ weights for table in self._tables)
        return Counts(hits, true, decided, known[0] if known else np.broadcast_to(true.sum(0), true.shape), self._only)


def counts_of(scored: ScoredRows) -> Counts:
    return Counter(scored)((np.ones(len(scored.truth)) if scored.weights is None else scored.weights)[:, None])


def share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.full(np.broadcast(part, whole).shape, np.nan), where=whole > 1e-300)


def mean_of_defined(by_class: np.ndarray) -> np.ndarray:
    return share(np.nansum(by_class, 0), np.isfinite(by_class).sum(0))
