"""The probability from which a row counts as positive, chosen for a goal."""

import math
from dataclasses import dataclass

import numpy as np

from parallel_trainer.objectives.counts import share
from parallel_trainer.support.errors import InputError

_BOUNDED = ("sensitivity", "specificity", "precision")
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Goal:
    """At least `level` of a figure; the best F1; or, without a figure, the threshold `level` itself."""

    figure: str | None
    level: float = math.nan

    @classmethod
    def parse(cls, given: str | float) -> "Goal":
        figure, equals, level = (word.strip() for word in str(given).lower().rpartition("="))
        if (equals, level) == ("", "f1"):
            return cls("f1")
        try:
            if (figure in _BOUNDED or not equals) and 0 <= float(level) <= 1:
                return cls(figure or None, float(level))
        except ValueError:
            pass
        raise InputError(
            f'--threshold is "{given}". Give f1, a probability, or a goal from 0 to 1, as in sensitivity=0.9, '
            "specificity=0.9 or precision=0.9."
        )

    def __str__(self) -> str:
        return "the best f1" if self.figure == "f1" else f"a {self.figure or 'probability'} of {self.level:g} or more"

    def choose(self, scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
        """Return the highest threshold that gives the sensitivity, or the lowest that keeps the other goals."""
        if self.figure is None:
            return self.level
        thresholds, places = np.unique(-scores[weights > 0], return_inverse=True)
        hits, alarms = (
            np.bincount(places, (weights * side)[weights > 0]).cumsum() for side in (is_positive, ~is_positive)
        )
        if not (hits[-1] and alarms[-1]):
            raise InputError("A threshold needs rows of both classes to be chosen on. Use fewer folds, or more data.")
        if self.figure == "f1":
            return float(-thresholds[(2 * hits / (hits + alarms + hits[-1])).argmax()])
        figures = {"sensitivity": hits / hits[-1], "specificity": 1 - alarms / alarms[-1]}
        reached = figures.get(self.figure, share(hits, hits + alarms))
        if not len(meeting := np.flatnonzero(reached >= self.level - _ROUNDING)):
            raise InputError(f"No threshold gives {self}: the most is {reached.max():.3g}. Lower the goal.")
        return float(-thresholds[meeting[0 if self.figure == "sensitivity" else -1]])
