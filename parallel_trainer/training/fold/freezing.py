"""Which of a model's weights stay frozen, and so can lie apart from the trained ones.

A weight that is frozen when the model is built can be unfrozen by `train_from_epoch`, or in a model that has
`set_epoch`: every process runs those at the same point. Any other such weight stays frozen, whatever its size, and a
pass after which it is not is refused.
"""

from collections.abc import Collection, Mapping

from torch import nn

from parallel_trainer.config.built_in import LINE_SEARCHES
from parallel_trainer.config.schema import Config
from parallel_trainer.optim.torch_adapter import requires_closure
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.model.layer_rules import by_parameter

_FEWEST_BYTES = 2**20  # less is not worth a second region, which keeps a model out of stacks


def frozen_parameters(trial: Trial, model: nn.Module) -> Collection[nn.Parameter]:
    """Return the parameters that can lie apart."""
    frozen = _large_frozen_part(trial, model)
    return () if not frozen or _why_kept(trial, model, frozen) else frozen


def frozen_note(trial: Trial, model: nn.Module) -> str | None:
    frozen = _large_frozen_part(trial, model)
    if not frozen:
        return None
    size = f"{sum(one.numel() for one in frozen) * trial.dtype.itemsize / 2**20:,.0f} MiB of frozen weights"
    reason = _why_kept(trial, model, frozen)
    if reason:
        return f"{size} are checkpointed with the trained ones, since {reason}."
    return f"{size} are left out of gradients, optimizer state and checkpoints."


def always_frozen(config: Config, flat_model: FlatModel) -> dict[str, nn.Parameter]:
    """Return the parameters that nothing may unfreeze, by name."""
    if _has_set_epoch(flat_model.module):
        return {}
    scheduled = by_parameter(config, flat_model.module, "train_from_epoch")
    return {name: one for name, one in flat_model.built_frozen.items() if one not in scheduled}


def refuse_unfrozen(parameters: Mapping[str, nn.Parameter]) -> None:
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            raise InputError(
                f'"{name}" was frozen when the model was built, and has been unfrozen since, as by its forward or '
                "train(). Unfreeze it in a method set_epoch(self, epoch) of the model, or with train_from_epoch in a "
                "layer rule. To train it from the start, do not freeze it.",
                "model",
            )


def _has_set_epoch(model: nn.Module) -> bool:
    return callable(getattr(model, "set_epoch", None))


def _large_frozen_part(trial: Trial, model: nn.Module) -> set[nn.Parameter]:
    frozen = {one for one in model.parameters() if not one.requires_grad and one.is_floating_point() and one.numel()}
    frozen -= by_parameter(trial.config, model, "train_from_epoch").keys()
    return frozen if sum(one.numel() for one in frozen) * trial.dtype.itemsize >= _FEWEST_BYTES else set()


def _why_kept(trial: Trial, model: nn.Module, frozen: Collection[nn.Parameter]) -> str | None:
    config = trial.config
    if any(code.constraint for code in trial.optimizers):
        return "the constraint may change them"
    if _has_set_epoch(model):
        return "set_epoch may unfreeze them"
    names = [config.optimizer.name, *(phase.optimizer.name for phase in config.phases)]
    if LINE_SEARCHES.intersection(names) or any(requires_closure(code.torch_class) for code in trial.optimizers):
        return "a line search takes all weights as one vector"
    is_averaged = config.train.ema or config.optimizer.first_averaged_epoch
    if is_averaged and any(((one == 0) & one.signbit()).any() for one in frozen):
        return "averaging turns their −0 into 0"
    return None
