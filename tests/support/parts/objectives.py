"""Losses and metrics of the kinds that users bring."""

import torch
from torch.nn import functional


def per_row(output, target):
    return functional.cross_entropy(output, target, reduction="none")


def scalar(output, target):
    return functional.cross_entropy(output, target)


def weighted_mean(output, target):
    return functional.cross_entropy(output, target, output.new_tensor([1, 10, 100]))


def weighted_pair(output, target):
    weight = output.new_tensor([1, 10, 100])
    return functional.cross_entropy(output, target, weight, reduction="sum"), weight[target].sum()


def in_batch_negatives(output, target):
    return functional.cross_entropy(output @ output.T, torch.arange(len(output)))


def named(output, target):
    chosen = target == 0
    return {
        "class": per_row(output["logits"], target),
        "size": output["logits"].square().mean() / 10,
        "masked": ((output["extra"][:, 0] - 1)[chosen].square().sum(), chosen.sum()),
    }


def margins(outputs, targets):
    top = outputs.topk(2).values
    return {"mean": (top[:, 0] - top[:, 1]).mean(), "right": (outputs.argmax(1) == targets).sum()}


def told_weights(output, target, weights):
    return (per_row(output, target) * weights).sum(), weights.sum()


def confidence(outputs, targets):
    return outputs.double().softmax(1).amax(1)


def masked_mean(output, target):
    """Is 0/0, and has a gradient of NaN, where every target is 0."""
    count = (target > 0).sum()
    return torch.nn.functional.cross_entropy(output, target, ignore_index=0, reduction="sum") / count * count, count
