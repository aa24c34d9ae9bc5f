"""Losses and metrics that follow another library's order of arguments: the truth first."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from parallel_trainer.objectives.scored_rows import ScoredRows

Function = Callable[..., Any]

_TRUTH = {"y_true", "labels_true", "true", "truth", "target", "targets", "label", "labels", "actual", "y", "gt", "y1"}
_DECISIONS = {"y_pred", "labels_pred", "y2"}
_PROBABILITIES = {"y_score", "y_prob", "y_proba"}
_OUTPUTS = {"output", "outputs", "pred", "preds", "prediction", "predictions", "predicted", "logits", "y_hat", "scores"}


@dataclass(frozen=True)
class TruthFirst:
    """Is called as `f(outputs, targets)`, and calls a function that names them the other way round."""

    function: Function
    names: tuple[str, str]

    def __call__(self, outputs: Any, targets: Any, **more: Any) -> Any:
        return self.function(targets, outputs, **more)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @property
    def is_scikit_learns(self) -> bool:
        return str(getattr(self._bare, "__module__", "")).startswith("sklearn.")

    @property
    def scores_one_class(self) -> bool:
        """Whether it has a positive class that its arguments do not name."""
        keywords = self.function.keywords if isinstance(self.function, functools.partial) else {}
        is_open = keywords.keys().isdisjoint({"pos_label", "labels"}) and keywords.get("average", "binary") == "binary"
        return self.is_scikit_learns and is_open and "pos_label" in self.__signature__.parameters

    @property
    def takes_probabilities(self) -> bool:
        return self.names[1] in _PROBABILITIES or getattr(self._bare, "__name__", "").endswith("log_loss")

    def on_classes(self, scored: ScoredRows, classes: Sequence[Any] | None) -> Any:
        """Call a function of scikit-learn's with labels, and with the decisions or probabilities that it names."""
        truth, decided, probabilities = scored.true_decisions, scored.decisions, scored.estimates
        if scored.task == "multilabel" and not scored.known.all():
            truth = scored.truth  # scikit-learn says that it cannot score them
        keywords = self.function.keywords if isinstance(self.function, functools.partial) else {}
        if classes is not None and keywords.keys() & {"pos_label", "labels"}:
            truth, decided = np.array(classes)[truth], np.array(classes)[decided]
            column = list(classes).index(keywords["pos_label"]) if keywords.get("pos_label") in classes else 1
        elif scored.is_binary:
            truth, decided, column = truth == scored.positive, decided == scored.positive, scored.positive
        if scored.is_binary:
            probabilities = probabilities[:, column]
        return self.function(truth, probabilities if self.takes_probabilities else decided)

    @property
    def _bare(self) -> Function:
        return self.function.func if isinstance(self.function, functools.partial) else self.function


def outputs_first(function: Function) -> Function:
    """Return a function that takes `(outputs, targets)`, going by the names of its first two parameters."""
    try:
        names = list(inspect.signature(getattr(function, "forward", function)).parameters)[:2]
    except (TypeError, ValueError):
        return function
    if len(names) == 2 and names[0] in _TRUTH and names[1] in _DECISIONS | _PROBABILITIES | _OUTPUTS:
        return TruthFirst(function, (names[0], names[1]))
    return function


def module_of(loss: Any) -> nn.Module | None:
    """Return the module that a loss is, if it is one."""
    loss = loss.function if isinstance(loss, TruthFirst) else loss
    return loss if isinstance(loss, nn.Module) else None
