"""Refuses a transform for `evaluation.augment` whose copies of a row are not of the same target."""

import copy

import numpy as np
import torch

from parallel_trainer.checks.findings import Findings
from parallel_trainer.parts.object_digest import object_digest
from parallel_trainer.runtime.augmenting import KEY
from parallel_trainer.runtime.batches import as_pair
from parallel_trainer.support.nested import leaves
from parallel_trainer.support.seeds import Purpose, seed_globals
from parallel_trainer.training.fold.fold import Fold

_ROWS, _DRAWS = 16, 16


def check_augmentation(fold: Fold, findings: Findings) -> None:
    trial, source = fold.trial, fold.trial.source
    if trial.augmentation is None:
        return
    rows = np.unique(fold.rows.train[np.linspace(0, len(fold.rows.train) - 1, _ROWS).astype(np.int64)])
    seed = seed_globals(0, Purpose.REHEARSAL)
    pair = source.assemble(source.fetch(rows, False, seed), source.fit(rows), trial.dtype)
    targets = (as_pair(trial.augmentation.transform(*copy.deepcopy(pair)), trial.dtype, KEY)[1] for _ in range(_DRAWS))
    is_a_map = any(isinstance(leaf, torch.Tensor) and leaf.ndim > 2 for _, leaf in leaves(pair[1]))
    is_built_in = fold.config.evaluation.augment and fold.config.evaluation.augment.is_built_in
    if (is_a_map and is_built_in) or any(object_digest(own) != object_digest(pair[1]) for own in targets):
        findings.refuse(
            f"The transform of {KEY} changes what is to be predicted, as mixup does, or a flip of a mask. So its "
            "outputs cannot be averaged. Name one that leaves the target as it is.",
            KEY,
        )
        return

    def mean() -> str:
        assert trial.augmentation is not None
        seed_globals(0, Purpose.REHEARSAL)
        return object_digest(trial.augmentation.mean(lambda inputs: inputs, copy.deepcopy(pair[0]), len(rows)))

    if mean() != mean():
        findings.refuse(
            f"The transform of {KEY} gave two different results with the same seed. Make its generator in __init__, "
            "or draw from the global generators.",
            KEY,
        )
