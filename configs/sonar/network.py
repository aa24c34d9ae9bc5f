"""Gorman and Sejnowski's network of sigmoid units, and its loss."""

from torch import Tensor, nn
from torch.nn import functional


def build(hidden: int) -> nn.Module:
    """Return the network up to its two output units' logits; the loss applies their sigmoid."""
    layers = [nn.Linear(60, hidden), nn.Sigmoid(), nn.Linear(hidden, 2)] if hidden else [nn.Linear(60, 2)]
    network = nn.Sequential(*layers)
    for parameter in network.parameters():
        nn.init.uniform_(parameter, -0.3, 0.3)
    return network


def squared_error(logits: Tensor, classes: Tensor) -> Tensor:
    """Half the squared error of each row, leaving out units that are within 0.2 of their target."""
    error = logits.sigmoid() - functional.one_hot(classes, 2)
    return (error * (error.abs() >= 0.2)).square().sum(dim=1) / 2
