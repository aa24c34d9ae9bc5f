"""The order of a loss's or a metric's arguments, which is always (output, target).

scikit-learn's metrics take the truth first, and are known by their module. The names of any other function's
parameters never decide how it is called: if they say the opposite order, it is refused.
"""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_trainer.objectives.scored_rows import ScoredRows
from parallel_trainer.runtime.calls import takes
from parallel_trainer.support.errors import InputError

Function = Callable[..., Any]

# scikit-learn's names for what its metrics take after the truth.
_DECISIONS = ("y_pred", "labels_pred", "y2")
_PROBABILITIES = ("y_score", "y_prob", "y_proba")

# The first that matches a name counts, so `pred_labels` is an output, and `target_probs` a target.
_MEANINGS = [
    ("output", r"pred|hat$|hat_|estimat|forecast|fitted|recon|(^|_)out(put)?s?($|_)"),
    ("target", r"true|truth|target|label|actual|observed|expected|gold|(^|_)gts?($|_)|^(ys?|y1|t|masks?|y_test)$"),
    ("output", r"logit|score|prob|^(p|y2)$"),
]


class ScikitLearnMetric:
    """One of scikit-learn's metrics, to be called as any other is."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._keywords = function.keywords if isinstance(function, functools.partial) else {}
        self._takes_probabilities = _first_two(function)[1] in _PROBABILITIES or "log_loss" in _bare(function).__name__
        self.takes_weights = takes(function, "sample_weight") and "sample_weight" not in self._keywords

    def __call__(self, outputs: Any, targets: Any, **weights: Any) -> Any:
        return self._function(targets, outputs, **weights)

    @property
    def scores_one_class(self) -> bool:
        """Whether it has a positive class that its arguments do not name."""
        is_open = not self._names_labels and self._keywords.get("average", "binary") == "binary"
        return is_open and "pos_label" in inspect.signature(self._function).parameters

    def on_classes(self, scored: ScoredRows, classes: Sequence[Any] | None, *, is_weighted: bool) -> Any:
        """Call it with labels, and with the decisions or the probabilities that it asks for."""
        truth, decided, probabilities = scored.true_decisions, scored.decisions, scored.estimates
        if scored.task == "multilabel" and not scored.known.all():
            truth = scored.truth  # scikit-learn says that it cannot score them
        if classes is not None and self._names_labels:
            truth, decided = np.array(classes)[truth], np.array(classes)[decided]
            positive = self._keywords.get("pos_label")
            column = list(classes).index(positive) if positive in classes else 1
        elif scored.is_binary:
            truth, decided, column = truth == scored.positive, decided == scored.positive, scored.positive
        if scored.is_binary:
            probabilities = probabilities[:, column]
        weights = {"sample_weight": scored.weights} if is_weighted and self.takes_weights else {}
        return self._function(truth, probabilities if self._takes_probabilities else decided, **weights)

    @property
    def _names_labels(self) -> bool:
        return "pos_label" in self._keywords or "labels" in self._keywords


def as_metric(function: Function, name: str, key: str) -> Function:
    """Return a metric that takes (outputs, targets). `name` and `key` are the config's."""
    is_scikit_learns = str(getattr(_bare(function), "__module__", "")).startswith("sklearn.")
    if is_scikit_learns and _first_two(function)[1] in _DECISIONS + _PROBABILITIES:
        return ScikitLearnMetric(function)
    check_argument_order(function, name, key)
    return function


def weights_keyword(function: Function) -> str | None:
    """Return the parameter by which a metric takes the rows' weights, if it has one."""
    if isinstance(function, ScikitLearnMetric):
        return "sample_weight" if function.takes_weights else None
    return next(
        (name for name in ("weights", "sample_weight") if takes(getattr(function, "forward", function), name)), None
    )


def check_argument_order(function: Function, name: str, key: str) -> None:
    """Refuse a loss or a metric whose parameters are named as (target, output)."""
    first, second = _first_two(function)
    if (_meaning(first), _meaning(second)) == ("target", "output"):
        raise InputError(
            f"{name} takes ({first}, {second}), but losses and metrics are called with (output, target). Change its "
            f"parameters to ({second}, {first}), or name a function of your own that calls it that way. If {first} is "
            "the model's output, rename it to `output`. To test or assess a finished run, give the new function "
            f"with --set {key}=FILE.py:NAME.",
            key,
        )


def _first_two(function: Function) -> list[str]:
    """Return the names of the first two positional parameters; "" for one that has none."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        return ["", ""]
    names = [own.name for own in parameters if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]
    return [*names, "", ""][:2]


def _meaning(parameter: str) -> str | None:
    return next((meaning for meaning, pattern in _MEANINGS if re.search(pattern, parameter.lower())), None)


def _bare(function: Function) -> Function:
    while isinstance(function, functools.partial):
        function = function.func
    return function
