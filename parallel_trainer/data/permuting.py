"""`data.permute_targets`: gives each row another's target, in a way that keeps what rows have in common."""

import numpy as np

from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.data.units import units_of
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.seeds import Purpose, generator_for


def permuted(source: ArraySource, seed: int, group_duplicates: bool | None) -> ArraySource:
    """Where each group has one target, the groups exchange theirs. Otherwise targets move within their group."""
    data = source.description
    if data.targets.values is None:
        raise InputError("data.permute_targets needs one array or matrix of targets.", "data.permute_targets")
    rows, generator = data.labelled, generator_for(seed, Purpose.PERMUTATION)
    joined = units_of(source, group_duplicates).first_rows
    units = next(own for own in (joined, data.groups, np.arange(data.rows)) if own is not None)[rows]
    _, first, unit_of = np.unique(units, return_index=True, return_inverse=True)
    targets, donors = data.targets.values[rows], np.arange(data.rows)
    if np.array_equal(targets, targets[first[unit_of]], equal_nan=True):
        donors[rows] = rows[first[generator.permutation(len(first))][unit_of]]
    else:
        blocks = np.zeros(len(rows)) if data.groups is None else unit_of
        donors[rows[np.argsort(blocks, kind="stable")]] = rows[np.lexsort([generator.random(len(rows)), blocks])]
    return source.with_targets_of(donors, moves_weights=_follow_the_targets(data.weights, rows, targets))


def _follow_the_targets(weights: np.ndarray | None, rows: np.ndarray, targets: np.ndarray) -> bool:
    """As the weights of classes do."""
    _, first, which = np.unique(targets.reshape(len(rows), -1), axis=0, return_index=True, return_inverse=True)
    return weights is not None and np.array_equal(weights[rows], weights[rows][first[which.reshape(-1)]])
