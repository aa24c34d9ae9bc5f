"""Steps the weights by what a LightningModule's `configure_optimizers` returns."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from parallel_trainer.config.built_in import LOGGED
from parallel_trainer.interface.results import MetricValues
from parallel_trainer.optim.method import Rates
from parallel_trainer.optim.optimizer import Optimizer
from parallel_trainer.optim.schedules import RateSchedule
from parallel_trainer.optim.torch_adapter import TorchOptimizerAdapter, rates_of, requires_closure
from parallel_trainer.optim.torch_state import pack, unpack
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.seeds import Purpose
from parallel_trainer.support.text import listing
from parallel_trainer.training.fold.fold import Fold
from parallel_trainer.training.model.flat_model import FlatModel
from parallel_trainer.training.model.layer_rules import factors_of

_KEY = "model.lightning"


class _Scheduled(NamedTuple):
    """As Lightning's `lr_scheduler` dict."""

    scheduler: Any
    interval: str = "epoch"
    frequency: int = 1
    monitor: str | None = None


class ModuleSchedule(RateSchedule):
    """The module's schedulers act on its optimizer themselves, so the rates are only read off."""

    def __init__(self, fold: Fold, optimizer: torch.optim.Optimizer, schedulers: list[_Scheduled]) -> None:
        super().__init__(fold.config, rates_of(optimizer.param_groups[0]), fold.batches_per_epoch, None)
        self._optimizer, self._schedulers = optimizer, schedulers
        self._counts = {"step": 0, "epoch": 0}  # steps within the epoch, and epochs

    def rates(self, steps: int, epoch: int, regime: int) -> Rates:
        return rates_of(self._optimizer.param_groups[0])

    @property
    def follows_scores(self) -> bool:
        return _follow_validation(self._schedulers)

    def after(self, unit: str, validation: MetricValues | None = None, training: MetricValues | None = None) -> None:
        self._counts = {"step": 0, "epoch": self._counts["epoch"], unit: self._counts[unit] + 1}
        logged = {**(training or {}), **(validation or {})}
        for scheduler, interval, frequency, monitor in self._schedulers:
            if interval != unit or self._counts[unit] % frequency:
                continue
            if monitor and validation is not None and LOGGED + monitor not in logged:
                names = listing(name.removeprefix(LOGGED) for name in logged if name.startswith(LOGGED))
                raise InputError(f'The scheduler monitors "{monitor}", but the module logs only: {names}.', _KEY)
            if not monitor or logged.get(LOGGED + monitor) is not None:
                with warnings.catch_warnings(action="ignore", category=UserWarning):  # after a resume, of their order
                    scheduler.step(*[logged[LOGGED + monitor]] if monitor else [])

    def state_dict(self) -> dict[str, Tensor]:
        return pack([self._counts, [own.scheduler.state_dict() for own in self._schedulers]], "schedule")

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        self._counts, states = unpack(tensors, torch.device("cpu"))
        for own, state in zip(self._schedulers, states, strict=True):
            own.scheduler.load_state_dict(state)


def monitors_validation(model: Any) -> bool:
    """Tell whether a scheduler of the module follows a score of rows outside the training set."""
    return _follow_validation(_read(model.configure_optimizers())[1])


def _follow_validation(schedulers: list[_Scheduled]) -> bool:
    return any(own.monitor and not own.monitor.startswith("train") for own in schedulers)


def configured(fold: Fold, flat_model: FlatModel) -> tuple[Optimizer, RateSchedule]:
    model: Any = flat_model.module
    layout, weights = flat_model.layout, flat_model.weights
    fold.seed(Purpose.STEP)
    own, schedulers = _read(model.configure_optimizers())
    mask = flat_model.mask_of([parameter for group in own.param_groups for parameter in group["params"]])
    if not mask:
        raise InputError("The optimizer of configure_optimizers has none of the module's parameters.", _KEY)
    # Lightning gives every optimizer a closure. Torch's own only call it first, apart from LBFGS.
    with_closure = requires_closure(type(own)) or not type(own).__module__.startswith("torch.optim")
    method = TorchOptimizerAdapter(own, flat_model.parameters, {}, layout, weights, with_closure=with_closure)
    factors = factors_of(fold.config, model, flat_model.parameters)
    optimizer = Optimizer(fold.config, None, factors, layout, weights, mask, method=method)
    return optimizer, ModuleSchedule(fold, own, schedulers)


def _read(returned: Any) -> tuple[torch.optim.Optimizer, list[_Scheduled]]:
    """Take any of the forms that Lightning allows for one optimizer."""
    schedulers: list[Any] = []
    if isinstance(returned, list | tuple) and len(returned) == 2 and isinstance(returned[0], list | tuple):
        returned, schedulers = (
            returned[0],
            list(returned[1]) if isinstance(returned[1], list | tuple) else [returned[1]],
        )
    returned = returned[0] if isinstance(returned, list | tuple) and len(returned) == 1 else returned
    shared = dict(returned) if isinstance(returned, Mapping) else {"optimizer": returned}
    if not isinstance(optimizer := shared.get("optimizer"), torch.optim.Optimizer):
        raise InputError("configure_optimizers must return one optimizer. For several, use `phases`.", _KEY)
    found = []
    for entry in [*schedulers, *filter(None, [shared.get("lr_scheduler")])]:
        keys = {"monitor": shared.get("monitor"), **(entry if isinstance(entry, Mapping) else {"scheduler": entry})}
        own = _Scheduled(**{key: keys[key] for key in _Scheduled._fields if key in keys})
        follows = isinstance(own.scheduler, ReduceLROnPlateau) or keys.get("reduce_on_plateau")
        if follows and (not own.monitor or own.interval != "epoch"):
            raise InputError('ReduceLROnPlateau needs a "monitor", and the interval "epoch".', _KEY)
        found.append(own if follows else own._replace(monitor=None))
    return optimizer, found
