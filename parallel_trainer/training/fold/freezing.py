"""Decides which of a model's weights are certain to stay frozen, and so can lie apart from the trained ones."""

import itertools
from collections.abc import Collection, Iterator
from types import CodeType

from torch import nn

from parallel_trainer.config.built_in import LINE_SEARCHES
from parallel_trainer.optim.closures import requires_closure
from parallel_trainer.parts.object_digest import is_installed
from parallel_trainer.support.errors import InputError
from parallel_trainer.training.fold.trial import Trial
from parallel_trainer.training.model.layer_rules import by_parameter

_FEWEST_BYTES = 2**20  # less is not worth a second region, which keeps a model out of stacks


def frozen_parameters(trial: Trial, model: nn.Module) -> Collection[nn.Parameter]:
    """Return the parameters that can lie apart."""
    frozen = _large_frozen_part(trial, model)
    return () if not frozen or _why_kept(trial, model, frozen) else frozen


def frozen_note(trial: Trial, model: nn.Module) -> str | None:
    if not (frozen := _large_frozen_part(trial, model)):
        return None
    size = f"{sum(one.numel() for one in frozen) * trial.dtype.itemsize / 2**20:,.0f} MiB of frozen weights"
    if reason := _why_kept(trial, model, frozen):
        return f"{size} are checkpointed with the trained ones, since {reason}."
    return f"{size} are left out of gradients, optimizer state and checkpoints."


def thawed_error(name: str) -> InputError:
    return InputError(
        f'"{name}" was frozen when the model was built, and now has a gradient. Thaw it in set_epoch, or with '
        "train_from_epoch in a layer rule.",
        "model",
    )


def _large_frozen_part(trial: Trial, model: nn.Module) -> set[nn.Parameter]:
    frozen = {one for one in model.parameters() if not one.requires_grad and one.is_floating_point() and one.numel()}
    frozen -= by_parameter(trial.config, model, "train_from_epoch").keys()
    return frozen if sum(one.numel() for one in frozen) * trial.dtype.itemsize >= _FEWEST_BYTES else set()


def _why_kept(trial: Trial, model: nn.Module, frozen: Collection[nn.Parameter]) -> str | None:
    config = trial.config
    if any(code.constraint for code in trial.optimizers):
        return "the constraint may change them"
    if callable(getattr(model, "set_epoch", None)):
        return "set_epoch may thaw them"
    for kind in dict.fromkeys(map(type, model.modules())):
        if any(name.startswith("requires_grad") for name in _names_in_passes(kind)):
            return f"{kind.__name__} may thaw them"
    names = [config.optimizer.name, *(phase.optimizer.name for phase in config.phases)]
    if LINE_SEARCHES.intersection(names) or any(requires_closure(code.torch_class) for code in trial.optimizers):
        return "a line search takes all weights as one vector"
    is_averaged = config.train.ema or config.optimizer.first_averaged_epoch
    if is_averaged and any(((one == 0) & one.signbit()).any() for one in frozen):
        return "averaging turns their −0 into 0"
    return None


def _names_in_passes(kind: type) -> Iterator[str]:
    """Yield the names that the user's own `forward` and `train` mention, and the methods that those call."""
    pending, seen = ["forward", "train", "training_step"], set()
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            methods = (vars(base).get(name) for base in kind.__mro__ if not is_installed(base))
            codes = [code for method in methods if isinstance(code := getattr(method, "__code__", None), CodeType)]
            pending += (found := list(itertools.chain.from_iterable(code.co_names for code in codes)))
            yield from found
