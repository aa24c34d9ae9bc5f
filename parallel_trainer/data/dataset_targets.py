"""The task and the classes of a `Dataset`. They are those of its items, whatever a table or an attribute lists."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from parallel_trainer.config.schema import Config
from parallel_trainer.data.targets import Targets, interpret
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing

ReadTargets = Callable[[Sequence[int]], list[np.ndarray]]
"""Gives the target of each of these items, with a first axis of 1."""

_MOST_LISTED_CLASSES = 1000


class Found(NamedTuple):
    targets: Targets
    values: np.ndarray | None  # that the data's digest covers
    listed_strata: np.ndarray | None = None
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
        return Found(interpret(pairs := np.concatenate(read(range(rows))), config), pairs)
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
    if values is None:
        return Found(as_listed, listed)
    if as_listed.task == "regression":  # the items may be scaled, and no label is taken from the list
        return Found(as_listed, listed)
    whole = values.dtype.kind == "f" and (values % 1 == 0).all()
    own = interpret(values.astype(np.int64) if whole else values, config, encode=False)
    pairs = sorted(set(zip(values.tolist(), labels.tolist(), strict=True)))
    if own.classes and len(pairs) == len(own.classes) == len(set(labels.tolist())) == len({at for at, _ in pairs}):
        return Found(replace(own, classes=tuple(label for _, label in pairs)), listed, as_listed.strata)
    warning = (
        "The targets that are listed beside the Dataset are not those of its items. They only stratify the folds: "
        "the task and the classes are the items'. Name the classes in data.classes."
    )
    return Found(own, listed, as_listed.strata, None if config.data.classes else warning)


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
