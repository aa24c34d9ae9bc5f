"""Works out the task and the classes from the targets, and turns the user's labels into class indices.

Those of a `Dataset` are those of its items, whatever a table or an attribute lists beside it.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from parallel_trainer.config.data import Task
from parallel_trainer.config.schema import Config
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing

_FEW_LABELS = 20
_IGNORED = -100
_REGRESSION_LOSS = re.compile(r"torch\.nn[\w.]*:(mse|l1|smooth_?l1|huber|poisson_?nll)_?loss", re.IGNORECASE)
_MOST_LISTED_CLASSES = 1000
_NEGATIVE = {"0", "no", "false", "negative", "neg", "absent", "none", "healthy", "normal", "control", "benign", "ham"}


@dataclass(frozen=True)
class Targets:
    task: Task
    shape: tuple[int, ...]  # of one row's target
    outputs: int  # the number of values that a model should give for one row
    classes: tuple[Any, ...] | None = None
    ignore_index: int = _IGNORED
    values: np.ndarray | None = None  # as the loss gets them; None if only a Dataset's items know
    has_events: bool = False  # each row's target is a time and an event

    @property
    def strata(self) -> np.ndarray | None:
        """One class for each row, where rows have one; or its event."""
        if self.has_events and self.values is not None:
            return self.values[:, 1].astype(np.int64)
        if self.task != "classification" or self.values is None:
            return None
        if self.values.dtype.kind == "f" and self.values.ndim == 2:
            return self.values.argmax(axis=1)
        return self.values if self.values.ndim == 1 else None

    @property
    def may_be_scores(self) -> bool:
        """Whether the classes are so many whole numbers that they could be a quantity."""
        return len(self.classes or ()) > _FEW_LABELS and not self.shape and type((self.classes or ())[0]) is int

    @property
    def has_labels(self) -> bool:
        """Whether each row has one class, whose label is a number other than its index."""
        classes = self.classes or ()
        is_numeric = all(isinstance(label, int | float) for label in classes)
        return not self.shape and is_numeric and classes != tuple(range(len(classes)))

    def lacks_a_class(self, rows: np.ndarray) -> bool:
        """Whether some class, or some side of a label, is in the data and not among these rows."""
        if self.task == "multilabel" and self.values is not None and len(rows):
            labels = self.values.reshape(len(self.values), -1)
            return any((side.any(axis=0) != side[rows].any(axis=0)).any() for side in (labels > 0.5, labels <= 0.5))
        if self.strata is None or self.has_events or not len(rows):
            return False
        return len(np.setdiff1d(self.strata, [*np.unique(self.strata[rows]), self.ignore_index])) > 0

    def labels_of(self, indices: np.ndarray) -> np.ndarray:
        """Return the numbers that class indices stand for, as float64. An ignored target keeps its value."""
        labels = np.array(self.classes, np.float64).take(indices, mode="clip")
        return np.where(indices == self.ignore_index, self.ignore_index, labels)

    @property
    def has_missing(self) -> bool:
        return self.values is not None and self.values.dtype.kind == "f" and bool(np.isnan(self.values).any())

    @property
    def positive(self) -> int | None:
        """Of two classes, the index of the one that the labels themselves mark as the event, if they do."""
        names = [re.sub("[-_ ]+", " ", str(label).casefold()).removesuffix(".0") for label in self.classes or ()]
        if len(names) != 2:
            return None
        if set(self.classes or ()) == {-1, 1}:
            return (self.classes or ()).index(1)
        denies = [
            own in _NEGATIVE or bool(re.fullmatch(f"(no|not|non) ?{re.escape(other)}", own))
            for own, other in (names, names[::-1])
        ]
        return denies.index(False) if sum(denies) == 1 else None

    @property
    def default_loss(self) -> str:
        losses = {"classification": "cross_entropy", "multilabel": "binary_cross_entropy", "regression": "mse"}
        return losses[self.task]


def interpret(values: np.ndarray, config: Config, *, encode: bool = True) -> Targets:
    """Interpret an array of targets. Without `encode`, whole numbers are taken to be class indices already."""
    if config.loss and config.loss.name == "cox":
        return _times_and_events(values, config)
    loss = _loss_name(config)
    ignored, task = _ignore_index(config), task_of(values, config, encode=encode)
    if task != "classification":
        _check_numbers(values, task)
        return Targets(task, values.shape[1:], math.prod(values.shape[1:]), values=values.astype(np.float64))
    if values.size == len(values) and encode:
        targets = _labels(values.reshape(-1), config.data.classes, ignored)
    else:
        targets = _indices(values, ignored)
    if loss != "binary_cross_entropy":
        return targets
    if targets.outputs > 2:
        message = f"binary_cross_entropy needs two classes, but there are {targets.outputs}. Use cross_entropy."
        raise InputError(message, "loss")
    if encode and config.data.classes is None and _begins_with_positive(targets, config.data.positive):
        targets = _labels(values.reshape(-1), (targets.classes or ())[::-1], ignored)
    return replace(targets, outputs=1)


def _begins_with_positive(targets: Targets, named: Any) -> bool:
    """A binary loss takes the second class as the positive one, as its `pos_weight` does. A label 1 stays that."""
    if targets.shape or targets.classes in (None, (0, 1), (-1, 1)):
        return False
    return targets.positive == 0 if named is None else str(named) == str((targets.classes or ())[0])


def task_of(values: np.ndarray, config: Config, *, encode: bool = True) -> Task:
    return config.data.task or _infer_task(values, _loss_name(config), _ignore_index(config), floats_are_labels=encode)


def _loss_name(config: Config) -> str | None:
    """The user's own binary loss says as much of the targets as the built-in one."""
    if config.loss is None:
        return None
    return "binary_cross_entropy" if config.loss.targets else config.loss.name


def _ignore_index(config: Config) -> int:
    return config.loss.args.get("ignore_index", _IGNORED) if config.loss else _IGNORED


def _is_a_class(label: int, labels: list[Any], classes: Sequence[Any] | None) -> bool:
    """Tell whether PyTorch's mark for an ignored target is a label like the others, as among -100, 0 and 100."""
    if label != _IGNORED or label not in labels:
        return False
    if classes is not None:
        return label in classes
    return len(labels) < 3 or max(abs(other) for other in labels if other != label) > max(_FEW_LABELS, 2 * len(labels))


def _infer_task(values: np.ndarray, loss: str | None, ignored: int, *, floats_are_labels: bool) -> Task:
    one_per_row = values.size == len(values)
    if loss in ("mse", "l1"):
        return "regression"
    if loss == "cross_entropy" or (loss == "dice" and _are_whole(values)) or values.dtype.kind == "U":
        return "classification"
    if loss == "binary_cross_entropy":
        return "classification" if one_per_row else "multilabel"
    if not one_per_row:
        if not np.isin(values[~np.isnan(values)], (0, 1)).all():
            return "regression"
        return "classification" if _are_probabilities(values) else "multilabel"
    labels = np.unique(values[values != ignored])
    if not _are_whole(labels) or (values.dtype.kind == "f" and not floats_are_labels):
        return "regression"
    if _REGRESSION_LOSS.fullmatch(loss or "") and labels.tolist() != list(range(len(labels))):
        return "regression"  # as classes, the loss would get their indices
    if len(labels) <= _FEW_LABELS:
        return "classification"
    counted_off = labels[0] in (0, 1) and labels[-1] - labels[0] + 1 == len(labels) <= len(values) / 2
    return "classification" if counted_off else "regression"


def _labels(values: np.ndarray, classes: Sequence[Any] | None, ignored: int) -> Targets:
    """Encode one label per row."""
    if values.dtype.kind == "f":
        if classes is None and not _are_whole(values):
            raise InputError(
                "The targets are not whole numbers, so they cannot be classes. "
                "Use a regression loss such as mse, or list the labels in data.classes.",
                "data.targets",
            )
        values = values.astype(np.int64) if _are_whole(values) else values
    found, positions = np.unique(values, return_inverse=True)
    labels = found.tolist()
    skipped = None if _is_a_class(ignored, labels, classes) else ignored
    if classes is None:
        classes = [label for label in labels if label != skipped]
        if values.dtype.kind in "iu" and 0 <= ignored < len(classes):
            # The ignored label would collide with an index, so every label is its own index, as in PyTorch.
            return _indices(values, ignored)
    indices = {label: index for index, label in enumerate(classes)}
    if len(indices) < max(2, len(classes)):
        message = f"Classification needs two or more different classes, but has: {listing(classes)}."
        raise InputError(f"{message} Check data.targets and data.classes.", "data.targets")
    if unknown := [label for label in labels if label not in indices and label != skipped]:
        raise InputError(
            f"The targets hold {listing(map(repr, unknown))}, but the classes are {listing(map(repr, classes))}. "
            "Correct the labels, or list them all in data.classes.",
            "data.targets",
        )
    encoded = np.array([ignored if label == skipped else indices[label] for label in labels], dtype=np.int64)
    return Targets("classification", (), len(classes), tuple(classes), ignored, encoded[positions])


def _indices(values: np.ndarray, ignored: int) -> Targets:
    """Take targets that need no encoding: class indices of any shape, or rows of probabilities."""
    if values.dtype.kind == "U" and values.size == len(values):
        return _labels(values.reshape(-1), None, ignored)
    if _are_probabilities(values):
        count, values = values.shape[1], values.astype(np.float64)
    elif _are_whole(values) and (values[values != ignored] >= 0).all():
        values = values.astype(np.int64)
        count = int(values[values != ignored].max(initial=1)) + 1
    else:
        raise InputError(
            "These targets are used as they are, so they must be class indices from 0, or rows of "
            "probabilities. Renumber them, set loss.args.ignore_index, or set data.task to regression.",
            "data.targets",
        )
    values = values.reshape(-1) if values.size == len(values) else values
    return Targets("classification", values.shape[1:], count, tuple(range(count)), ignored, values)


def _times_and_events(values: np.ndarray, config: Config) -> Targets:
    fix = "Set data.targets to [TIME, EVENT], where an event is 1, and 0 means censored."
    if values.shape[1:] != (2,) or values.dtype.kind == "U":
        raise InputError(f"cox needs two numbers for each row. {fix}", "data.targets")
    if others := np.setdiff1d(values[:, 1], (0, 1)).tolist():
        raise InputError(f"cox takes the second target as the event, but it holds {others[0]:g}. {fix}", "data.targets")
    if config.data.task not in (None, "regression"):
        raise InputError(f"cox gives risks, so the task cannot be {config.data.task}. Remove it.", "data.task")
    return Targets("regression", (2,), 1, values=values.astype(np.float64), has_events=True)


def _check_numbers(values: np.ndarray, task: Task) -> None:
    if values.dtype.kind == "U":
        raise InputError(f"The targets are text, but {task} needs numbers. Use cross_entropy.", "data.targets")
    if task == "multilabel" and ((values < 0) | (values > 1)).any():
        raise InputError("Multi-label targets must lie from 0 to 1. Recode them.", "data.targets")


def _are_whole(values: np.ndarray) -> bool:
    return values.dtype.kind in "biu" or (values.dtype.kind == "f" and bool((values == values.round()).all()))


def _are_probabilities(values: np.ndarray) -> bool:
    if values.ndim != 2 or values.shape[1] < 2 or values.dtype.kind == "U":
        return False
    return bool(values.min() >= 0 and np.allclose(values.sum(axis=1), 1, atol=1e-3))


ReadTargets = Callable[[Sequence[int]], list[np.ndarray]]
"""Gives the target of each of these items, with a first axis of 1."""


class Found(NamedTuple):
    targets: Targets
    values: np.ndarray | None  # that the data's digest covers
    warning: str | None = None


def find_targets(
    config: Config, rows: int, sample: dict[int, np.ndarray] | None, listed: np.ndarray | None, read: ReadTargets
) -> Found:
    """`sample` has some items' targets, if these are tensors. `listed` has a table's or an attribute's, for all."""
    try:
        found = _find(config, rows, sample, listed, read)
    except InputError:
        takes_any = config.loss.name in ("model", "cosine_embedding") if config.loss else config.has_own_steps
        if not takes_any:
            raise
        scalars = listed is None and sample is not None and all(target.size == 1 for target in sample.values())
        found = Found(Targets(config.data.task or "regression", (), 1), _all(rows, read) if scalars else listed)
    return found._replace(targets=_named(found.targets, config.data.classes)) if config.data.classes else found


def _find(
    config: Config, rows: int, sample: dict[int, np.ndarray] | None, listed: np.ndarray | None, read: ReadTargets
) -> Found:
    is_scalar = sample is not None and all(target.size == 1 for target in sample.values())
    if listed is not None:
        as_listed = interpret(listed, config, encode=False)
        if sample is None or not is_scalar or listed.size != rows:
            return Found(as_listed, listed)
        return _reconciled(config, as_listed, listed, sample, read)
    if sample is None:
        return Found(Targets(config.data.task or "regression", (), 1), None)
    if config.loss and config.loss.name == "cox":  # the folds need every row's event
        pairs = np.concatenate(read(range(rows)))
        return Found(interpret(pairs, config), pairs)
    if is_scalar and (values := _all(rows, read)) is not None:
        return Found(interpret(values, config, encode=False), values)
    targets = _of_several(list(sample.values()), config)
    one_hot = targets.task == "classification" and len(targets.shape) == 1 and config.data.task is None
    if one_hot and config.loss is not None and not config.loss.is_built_in:  # a rare row may have two labels
        targets = _of_several(read(range(rows)), config)
    return Found(targets, None)


def _all(rows: int, read: ReadTargets) -> np.ndarray | None:
    values = np.concatenate([target.reshape(-1) for target in read(range(rows))])
    return values if len(values) == rows else None


def _of_several(pieces: list[np.ndarray], config: Config) -> Targets:
    first = pieces[0]
    if all(piece.shape == first.shape for piece in pieces):
        return replace(interpret(np.concatenate(pieces), config, encode=False), values=None)
    whole = interpret(np.concatenate([piece.reshape(1, -1) for piece in pieces], axis=1), config, encode=False)
    shape = first.shape[1:] if first.size > 1 or whole.task != "classification" else ()
    return replace(whole, shape=shape, outputs=whole.outputs if whole.classes else first.size, values=None)


def _reconciled(
    config: Config, as_listed: Targets, listed: np.ndarray, sample: dict[int, np.ndarray], read: ReadTargets
) -> Found:
    """Compare the list with the sample and with an item of each class. Where they part, all items are read."""
    labels = listed.reshape(-1)
    firsts = np.unique(labels, return_index=True)[1].tolist() if as_listed.classes else []
    firsts = firsts[:_MOST_LISTED_CLASSES]
    seen = sample | dict(zip(firsts, read(firsts), strict=True))
    expected = (labels if as_listed.values is None else as_listed.values.reshape(-1))[list(seen)]
    if np.allclose(expected, [target.item() for target in seen.values()], rtol=1e-5):
        return Found(as_listed, listed)
    values = _all(len(labels), read)
    if values is None or as_listed.task == "regression":  # the items may be scaled, and no label is taken from the list
        return Found(as_listed, listed)
    whole = values.dtype.kind == "f" and (values % 1 == 0).all()
    own = interpret(values.astype(np.int64) if whole else values, config, encode=False)
    pairs = sorted(set(zip(values.tolist(), labels.tolist(), strict=True)))
    if own.classes and len(pairs) == len(own.classes) == len(set(labels.tolist())) == len({at for at, _ in pairs}):
        return Found(replace(own, classes=tuple(label for _, label in pairs)), listed)
    warning = (
        "The targets that are listed beside the Dataset are not those of its items, so the task, the classes and "
        "the folds follow the items. Name the classes in data.classes."
    )
    return Found(own, listed, None if config.data.classes else warning)


def _named(targets: Targets, names: list[Any]) -> Targets:
    """A Dataset's items hold class indices, and `data.classes` names them."""
    found = targets.classes or ()
    if targets.task != "classification" or len(names) < len(found) or len(set(names)) < len(names):
        raise InputError(
            f"data.classes must name each of the items' class indices once, but the task is {targets.task}"
            + (f", with {len(found)} classes" if found else "")
            + ". Correct it, or set data.task.",
            "data.classes",
        )
    if set(found) == set(names) and list(found) != names:
        message = f"The Dataset's items number the classes as {listing(found)}. List them in that order."
        raise InputError(message, "data.classes")
    return replace(targets, classes=tuple(names), outputs=1 if targets.outputs == 1 else len(names))
