"""One optimizer step: clip the gradient, apply the layers' factors, and hand it to the method."""

import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from parallel_trainer.config.conflicts import line_search_conflicts
from parallel_trainer.config.schema import Config
from parallel_trainer.errors import InputError
from parallel_trainer.optim.built_in import BuiltInMethod
from parallel_trainer.optim.layout import Layout
from parallel_trainer.optim.line_search import ClosureMethod, ConjugateGradients
from parallel_trainer.optim.method import Closure, Factors, Groups, LossAndGradient, Method, grouped
from parallel_trainer.optim.rules import RULES, Rates, Rule
from parallel_trainer.optim.torch_adapter import TorchOptimizerAdapter


class Optimizer:
    """`torch_class` is the class that the config names by its path, if it does."""

    def __init__(
        self, config: Config, torch_class: Any, factors: Sequence[Factors], layout: Layout, weights: Tensor
    ) -> None:
        self._config = config.optimizer
        self._layout = layout
        self.factors, groups = factors, grouped(factors)
        self._scaled = [(own.gradient, mask) for own, mask in groups.items() if own.gradient != 1]
        self.method = _method(config, torch_class, groups, layout, weights)

    def step(self, result: LossAndGradient, rates: Rates, closure: Closure) -> None:
        """Step the parameters that have a gradient, which is overwritten."""
        self.method.step(self._prepared(result), rates, lambda: self._prepared(closure()))

    def evaluating(self) -> AbstractContextManager[None]:
        """Within it, the weights are those that the optimizer wants to be evaluated."""
        return self.method.evaluating() if isinstance(self.method, TorchOptimizerAdapter) else nullcontext()

    def state_dict(self) -> dict[str, Tensor]:
        return self.method.state_dict()

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        self.method.load_state_dict(tensors)

    def _prepared(self, result: LossAndGradient) -> LossAndGradient:
        if limit := self._config.clip_value:
            for part in self._layout.parts(result.gradient, result.mask):
                part.clamp_(-limit, limit)
        if limit := self._config.clip_norm:
            for copy in self._layout.copies:
                _clip_norm(self._layout.parts(result.gradient, result.mask & copy), limit)
        for factor, mask in self._scaled:
            for part in self._layout.parts(result.gradient, result.mask & mask):
                part.mul_(factor)
        return result


def _clip_norm(parts: Sequence[Tensor], limit: float) -> None:
    norms = [torch.linalg.vector_norm(part, dtype=torch.float64) for part in parts]
    factor: Tensor | float
    if norms and not norms[0].is_cpu:  # reading the norm would wait for the GPU
        factor = (limit / (torch.linalg.vector_norm(torch.stack(norms)) + 1e-6)).nan_to_num(1).clamp(max=1)
    elif not (factor := limit / (math.hypot(*map(float, norms)) + 1e-6)) < 1:
        return
    for part in parts:
        part.mul_(factor)


def rule_of(config: Config) -> tuple[Rule, Rates]:
    """Return a built-in rule, and the rates that it is configured with."""
    settings = config.optimizer.settings
    momentum = settings["betas"][0] if "betas" in settings else settings.get("momentum", 0.0)
    rates = Rates(settings.pop("lr"), momentum, settings.pop("weight_decay"))
    return RULES[config.optimizer.name](**settings), rates


def needs_closure(torch_class: Any) -> bool:
    step = getattr(torch_class, "step", None)
    closure = inspect.signature(step).parameters.get("closure") if callable(step) else None
    return closure is not None and closure.default is closure.empty


def _method(config: Config, torch_class: Any, groups: Groups, layout: Layout, weights: Tensor) -> Method:
    name, part = config.optimizer.name, config.optimizer.part
    if name in RULES:
        return BuiltInMethod(*rule_of(config), groups, layout, weights)
    settings = dict(part.args) if part else config.optimizer.settings
    if name == "cg":
        return ConjugateGradients(settings["max_iter"], settings["weight_decay"], groups, layout, weights)
    if part and not needs_closure(torch_class):
        return TorchOptimizerAdapter(functools.partial(torch_class, **settings), groups, layout, weights)
    for conflict in line_search_conflicts(config):
        raise InputError(conflict, "optimizer")
    decay = settings.pop("weight_decay", 0.0)
    if part is None:
        # Torch rounds this limit down, which ends a step of two iterations after the first.
        settings["max_eval"] = math.ceil(1.25 * settings["max_iter"])
    return ClosureMethod(
        functools.partial(torch_class or torch.optim.LBFGS, **settings), decay, groups, layout, weights
    )
