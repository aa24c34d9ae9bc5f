"""What a LightningModule finds as its `trainer`, and which of its hooks are not called."""

import dis
import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from parallel_trainer.config.schema import Config
from parallel_trainer.runtime.weights import cast
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import leaves
from parallel_trainer.support.user_code import names_in

_ATTRIBUTE = "parallel_trainer_trainer"
_CALLED = {"training_step", "validation_step", "configure_optimizers"}
_HOOK = re.compile(
    r"on_\w+|configure_\w+|\w+_dataloader|(training|validation|test)_(step|epoch)_end|(test|predict|lr_scheduler)_step"
    r"|optimizer_(step|zero_grad)|setup|teardown|prepare_data|backward|transfer_batch_to_device"
)


class Logged(NamedTuple):
    value: Any
    batch_size: int | None


class _NotOffered(InputError, AttributeError):
    """An AttributeError too, for code that only looks whether there is such an attribute."""


class Trainer:
    """Offers what does not depend on the process that computes a shard."""

    logger, sanity_checking, world_size, global_rank, local_rank, is_global_zero = None, False, 1, 0, 0, True
    accumulate_grad_batches, max_steps, num_devices = 1, -1, 1

    UNTRACEABLE = frozenset(["current_epoch", "global_step", "logged", "names", "left_out", "print"])
    """What differs from one training shard to the next, or has an effect."""

    def __init__(self, max_epochs: int, batches: int) -> None:
        self.max_epochs, self.num_training_batches = max_epochs, batches
        self.estimated_stepping_batches = max_epochs * batches
        self.current_epoch = self.global_step = 0
        self.training = True
        self.takes_index: dict[str, bool] = {}  # by the name of a step, whether it has a parameter for the batch's
        self.loggers: list[Any] = []
        self.logged: dict[str, Logged] = {}
        self.names: set[str] = set()  # of all that has been logged
        self.in_eval_mode: list[str] = []  # the outermost layers that stay so
        self.left_out: set[str] = set()  # of what was logged

    def __getattr__(self, name: str) -> Any:
        message = f"The module uses trainer.{name}, which is not offered under model.lightning. Do without it."
        if name in ("strategy", "optimizers", "lr_scheduler_configs"):
            message = (
                "The module asks for its optimizer or scheduler, which the workers that run its steps do not have. If "
                "that is to log the rate, leave it out: history.jsonl has it, and logging.every_steps gives more."
            )
        raise _NotOffered(message, "model.lightning")

    def log(
        self, name: str, value: Any, *_: Any, reduce_fx: Any = "mean", batch_size: int | None = None, **__: Any
    ) -> None:
        if getattr(reduce_fx, "__name__", reduce_fx) in ("mean", "avg"):
            self.logged[name] = Logged(value, batch_size)
            self.names.add(name)
        else:
            self.left_out.add(name)

    def print(self, *values: Any, **options: Any) -> None:
        print(*values, **options)

    def log_dict(self, dictionary: Mapping[str, Any], *_: Any, **options: Any) -> None:
        for name, value in dictionary.items():
            self.log(name, value, **options)


def attach_trainer(model: nn.Module, config: Config, dtype: torch.dtype, batches: int, in_eval_mode: list[str]) -> None:
    """Lightning does not call `train()` as it begins, so the layers that were built `in_eval_mode` stay so."""
    missing = [name for name in ("training_step", "configure_optimizers") if not defines(model, name)]
    if missing:
        message = f"model.lightning is set, but {type(model).__name__} defines no {missing[0]}. Add it, or a loss."
        raise InputError(message, "model.lightning")
    if not getattr(model, "automatic_optimization", True):
        raise InputError(
            f"{type(model).__name__} steps its optimizers itself. Write each of those steps as one of `phases`, and "
            "remove model.lightning.",
            "model.lightning",
        )
    cast(model, dtype)  # which it notes as its `dtype`
    trainer = Trainer(config.train.epochs, batches)
    for step in filter(functools.partial(defines, model), ("training_step", "validation_step")):
        trainer.takes_index[step] = len(inspect.signature(getattr(model, step)).parameters) > 1
    vars(model)[_ATTRIBUTE] = trainer
    names = set(in_eval_mode)
    trainer.in_eval_mode = [name for name in in_eval_mode if name.rpartition(".")[0] not in names]
    if in_eval_mode:
        vars(model)["train"] = functools.partial(_train_but, model, list(map(model.get_submodule, in_eval_mode)))
    for module in model.modules():
        if callable(getattr(module, "log_dict", None)):
            module.trainer = trainer  # type: ignore[assignment]
            vars(module).update(log=trainer.log, log_dict=trainer.log_dict, print=trainer.print)


def _train_but(model: nn.Module, in_eval_mode: list[nn.Module], mode: bool = True) -> nn.Module:
    type(model).train(model, mode)
    for layer in in_eval_mode:
        layer.training = False
    return model


def trainer_of(model: nn.Module) -> Trainer:
    trainer: Trainer = vars(model)[_ATTRIBUTE]
    return trainer


def uses_batch_index(model: Any) -> bool:
    """Tell whether `training_step` may look at its second argument."""
    if not trainer_of(model).takes_index["training_step"]:
        return False
    code = getattr(model.training_step, "__code__", None)
    if code is None or code.co_argcount < 3:
        return True
    loaded = [one.argval for one in dis.get_instructions(code) if "LOAD_FAST" in one.opname]  # names, or pairs of them
    return code.co_varnames[2] in {*code.co_cellvars, *(name for _, name in leaves(loaded))}


def follows_progress(model: nn.Module) -> bool:
    """Tell whether a method that a step may call names the epoch or the step."""
    methods = (own for kind in _own_classes(model) for name, own in vars(kind).items() if not _HOOK.fullmatch(name))
    names = (names_in(own.__code__) for own in methods if inspect.isfunction(own))
    return any(own & {"current_epoch", "global_step"} for own in names)


def defines(model: nn.Module, method: str) -> bool:
    return any(method in vars(kind) for kind in _own_classes(model))


def uncalled_hooks(model: nn.Module) -> list[str]:
    names = {name for kind in _own_classes(model) for name, value in vars(kind).items() if callable(value)}
    return sorted(filter(_HOOK.fullmatch, names - _CALLED))


def _own_classes(model: nn.Module) -> list[type]:
    libraries = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "builtins")
    return [kind for kind in type(model).__mro__ if kind.__module__.partition(".")[0] not in libraries]
