"""Survival analysis: Cox's partial likelihood, and Harrell's concordance index.

A target is (time, event), where an event of 0 means censored. The model gives a log risk: higher means sooner.
"""

import math

import numpy as np
import torch
from torch import Tensor

from parallel_trainer.objectives.losses import output_tensor
from parallel_trainer.support import elementary
from parallel_trainer.support.errors import InputError


class Cox:
    """The negative log partial likelihood for each event. Ties and weights count as in R's `coxph`."""

    def __init__(self, ties: str = "efron") -> None:
        if ties not in ("efron", "breslow"):
            raise InputError(f'ties is "{ties}". Choose efron or breslow.', "loss.args.ties")
        self._is_efron = ties == "efron"

    def __call__(self, output: Tensor, target: Tensor, weights: Tensor | None = None) -> tuple[Tensor, float]:
        risks, times, events, shares = _latest_first(output, target, weights, "cox")
        starts = np.flatnonzero(np.r_[True, times[1:] != times[:-1]])
        dead = np.flatnonzero(events)
        tie = np.searchsorted(starts, dead, side="right") - 1  # of each event, the run of equal times that holds it
        counts = np.bincount(tie)[tie]
        weighted = risks + torch.from_numpy(elementary.log(shares))
        at_risk = weighted.logcumsumexp(0)[np.r_[starts[1:], len(times)][tie] - 1]
        if self._is_efron:  # the k-th of d tied events finds k/d of them gone
            tied = risks.new_zeros(len(starts)).index_add(0, torch.from_numpy(tie), (weighted[dead] - at_risk).exp())
            gone = (np.arange(len(dead)) - np.searchsorted(tie, tie)) / counts
            at_risk = at_risk + torch.log1p(-torch.from_numpy(gone) * tied[tie])
        own, mean_share = shares[dead], np.bincount(tie, shares[dead])[tie] / counts
        total = (torch.from_numpy(mean_share) * at_risk - torch.from_numpy(own) * risks[dead]).sum()
        return total, float(own.sum())


def concordance(outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> float:
    """Of the pairs whose order in time is known, the share that the risks get right. Equal risks count half."""
    risks, times, events, shares = _latest_first(outputs, targets, weights, "concordance")
    ranks, dead = np.unique(risks.detach().numpy(), return_inverse=True)[1], np.flatnonzero(events)
    # An event can be compared with all rows before the first event at its time: those outlived it.
    outlived = dead[np.searchsorted(-times[dead], -times[dead])]
    right = 0.0
    for level in range(len(ranks).bit_length()):  # a run of rows from 0 is at most one block of each size
        keys = (np.arange(len(ranks)) >> level) * len(ranks) + ranks
        order = np.argsort(keys, kind="stable")
        keys, below = keys[order], np.r_[0, shares[order].cumsum()]
        asking = (outlived >> level) % 2 == 1
        block = (outlived[asking] >> level) - 1
        wanted = block * len(ranks) + ranks[dead[asking]]
        lower, equal = (below[np.searchsorted(keys, wanted, side)] for side in ("left", "right"))
        right += (shares[dead[asking]] * ((lower + equal) / 2 - below[block << level])).sum()
    pairs = (shares[dead] * np.r_[0, shares.cumsum()][outlived]).sum()
    return right / pairs if pairs else math.nan


def _latest_first(
    output: Tensor, target: Tensor, weights: Tensor | None, name: str
) -> tuple[Tensor, np.ndarray, np.ndarray, np.ndarray]:
    """Return risks, times, events and weights, in float64 on the CPU. At one time, the censored come first."""
    output = output_tensor(output)
    if not isinstance(target, Tensor) or target.shape[1:] != (2,):
        raise InputError(f"{name} needs a time and an event for each row. Set data.targets to [TIME, EVENT].", "data")
    if output.numel() != len(target):
        message = f"{name} needs one risk for each row, but outputs have the shape {tuple(output.shape)}."
        raise InputError(f"{message} Give the model one output.", "model")
    times, events = target.detach().cpu().double().numpy().T
    if not np.isin(events, (0, 1)).all():
        raise InputError(f"{name} needs events of 0 or 1, after the times. Set data.targets to [TIME, EVENT].", "data")
    shares = np.ones(len(times)) if weights is None else weights.cpu().double().numpy()
    order = np.lexsort((events, -times))
    order = order[shares[order] > 0]
    return output.reshape(-1).cpu().double()[order], times[order], events[order], shares[order]
