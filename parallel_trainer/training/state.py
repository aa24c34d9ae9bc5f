"""All that a fold needs to go on from a round's boundary."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from parallel_trainer.objectives.terms import Totals
from parallel_trainer.optim.optimizer import Optimizer
from parallel_trainer.training.network import Network


@dataclass
class Progress:
    """The part of the state that is not tensors. It is stored as JSON, which keeps floats exactly."""

    initial_fingerprint: str = ""
    epoch: int = 0  # epochs finished
    batch: int = 0  # batches finished in the epoch after that
    steps: int = 0
    announced_epoch: int = 0  # the last epoch whose `set_epoch` has had its effect on the buffers
    lr: float = 0.0  # of the last step
    totals: Totals = field(default_factory=dict)  # this epoch's training loss so far
    seconds: dict[str, float] = field(default_factory=dict)  # and its time
    best_epoch: int | None = None
    best_value: float | None = None
    stopped_early: bool = False
    history: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class FoldState:
    network: Network
    optimizer: Optimizer
    progress: Progress = field(default_factory=Progress)
    best: dict[str, Tensor] = field(default_factory=dict)  # the best epoch's weights and buffers

    def remember_best(self, epoch: int, value: float) -> None:
        self.progress.best_epoch, self.progress.best_value = epoch, value
        self.best = {name: tensor.clone() for name, tensor in self.network.tensors().items()}

    def export(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return views of the tensors, and the rest as plain data."""
        groups = {"model": self.network.tensors(), "optimizer": self.optimizer.state_dict(), "best": self.best}
        tensors = {f"{group}/{name}": tensor for group, named in groups.items() for name, tensor in named.items()}
        return tensors, asdict(self.progress)

    def restore(self, tensors: Mapping[str, Tensor], progress: Mapping[str, Any]) -> None:
        self.network.load(group_of(tensors, "model"))
        self.optimizer.load_state_dict(group_of(tensors, "optimizer"))
        self.best = group_of(tensors, "best")
        self.progress = Progress(**progress)


def group_of(tensors: Mapping[str, Tensor], group: str) -> dict[str, Tensor]:
    prefix = f"{group}/"
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
