"""What one batch does: its phases, each a gradient and a step. Ordinary training has one."""

from dataclasses import dataclass

from parallel_trainer.config import optimization
from parallel_trainer.config.schema import Config
from parallel_trainer.optim.optimizer import LayerOptimizer, Optimizer
from parallel_trainer.optim.schedules import RateSchedule
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.fold.trial import Function
from parallel_trainer.training.loop.lightning import configured
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.model.layer_rules import by_parameter, factors_of, phase_parameters


@dataclass(frozen=True)
class Phase:
    number: int
    name: str  # empty if the config has no phases
    every: int
    optimizer: Optimizer
    schedule: RateSchedule
    constraint: Function | None

    def titled(self, name: str) -> str:
        """Return what this phase's logged value or state of that name is called."""
        return f"{name}/{self.name}" if self.name else name


def phases_of(fold: Fold, flat_model: FlatModel) -> list[Phase]:
    config = fold.config
    if config.model.lightning:
        return [Phase(0, "", 1, *configured(fold, flat_model), fold.trial.optimizers[0].constraint)]
    trained = phase_parameters(config, flat_model.module)
    return [
        _phase(fold, flat_model, at, own.name, own.every, _with(config, own.optimizer), flat_model.mask_of(trained[at]))
        for at, own in enumerate(config.phases)
    ] or [_phase(fold, flat_model, 0, "", 1, config, None)]


def _phase(
    fold: Fold, flat_model: FlatModel, number: int, name: str, every: int, config: Config, mask: int | None
) -> Phase:
    trial, (torch_class, constraint) = fold.trial, fold.trial.optimizers[number]
    factors, of_layers = factors_of(config, flat_model.module, flat_model.parameters), _of_layers(fold, flat_model)
    optimizer = Optimizer(config, torch_class, factors, flat_model.layout, flat_model.weights, mask, of_layers)
    schedule = RateSchedule(config, optimizer.method.rates, fold.batches_per_epoch, trial.scheduler)
    return Phase(number, name, every, optimizer, schedule, constraint)


def _of_layers(fold: Fold, flat_model: FlatModel) -> list[LayerOptimizer]:
    config, found = fold.config, []
    chosen = by_parameter(config, flat_model.module, "optimizer")
    for rule, torch_class in fold.trial.layer_optimizers.items():
        own = config.layers[rule].optimizer
        assert own is not None
        mask = flat_model.mask_of([parameter for parameter, winner in chosen.items() if winner is own])
        found.append(LayerOptimizer(rule, _with(config, own), torch_class, mask))
    return found


def _with(config: Config, optimizer: optimization.Optimizer) -> Config:
    return config.model_copy(update={"optimizer": optimizer})
