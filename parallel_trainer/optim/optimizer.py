"""One optimizer step: clip the gradient, apply the layers' factors, and hand it to the method."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_trainer.config.conflicts import closure_conflicts
from parallel_trainer.config.schema import Config
from parallel_trainer.optim.built_in import RULES, BuiltInMethod, Rule
from parallel_trainer.optim.layout import Layout
from parallel_trainer.optim.line_search import ClosureMethod, ConjugateGradients
from parallel_trainer.optim.method import Closure, Factors, Groups, LossAndGradient, Method, Rates, grouped, within
from parallel_trainer.optim.torch_adapter import TorchOptimizerAdapter, closure_use, factory_of
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.nested import group_of, prefixed

_ROUNDING = 256  # in units of the last place


class LayerOptimizer(NamedTuple):
    """The optimizer of a layer rule."""

    rule: int
    config: Config  # with that optimizer as its own
    torch_class: Any
    mask: int


class Optimizer:
    """`torch_class` is the class that the config names by its path, if it does.

    It trains the parameters in `mask`, by default all. `method` takes the place of the one that the config names.
    """

    def __init__(
        self,
        config: Config,
        torch_class: Any,
        factors: Sequence[Factors],
        layout: Layout,
        weights: Tensor,
        mask: int | None = None,
        of_layers: Sequence[LayerOptimizer] = (),
        method: Method | None = None,
    ) -> None:
        self._config = config.optimizer
        self._layout = layout
        self.mask = layout.everything if mask is None else mask
        self.normed_biases: Sequence[tuple[int, int]] = ()
        """The number of each bias that BatchNorm may subtract again, with that of the BatchNorm's weight."""
        self.factors, groups = factors, grouped(factors)
        self._scaled = [(own.gradient, members) for own, members in groups.items() if own.gradient != 1]
        self._rest = self.mask & ~sum(own.mask for own in of_layers)
        if not self._rest:
            raise InputError("The layer rules leave the main optimizer nothing. Make one of theirs the main.", "layers")
        self.method = method or _method(config, torch_class, within(groups, self._rest), layout, weights)
        self._of_layers = {
            f"layers.{own.rule}": (_method(own.config, own.torch_class, chosen, layout, weights), own.mask & self.mask)
            for own in of_layers
            if (chosen := within(groups, own.mask & self.mask))
        }

    def step(self, result: LossAndGradient, rates: Rates, closure: Closure) -> None:
        """Step the parameters that have a gradient, which is overwritten."""
        result = self._prepared(result)
        for method, mask in self._of_layers.values():
            method.step(result._replace(mask=result.mask & mask), _following(method.rates, self.method, rates), closure)
        if self._of_layers:
            result = result._replace(mask=result.mask & self._rest)
        self.method.step(result, rates, lambda: self._prepared(closure()))

    def gradient_norm(self, result: LossAndGradient) -> float:
        return _joined(_norms(self._layout.parts(result.gradient, result.mask & self.mask)))

    def evaluating(self) -> AbstractContextManager[Any]:
        """Within it, the weights are those that the optimizer wants to be evaluated."""
        with ExitStack() as stack:
            for method in self._methods():
                if isinstance(method, TorchOptimizerAdapter):
                    stack.enter_context(method.evaluating())
            return stack.pop_all()

    def forget_momentum(self) -> None:
        for method in self._methods():
            method.forget_momentum()

    def state_dict(self) -> dict[str, Tensor]:
        own = {name: method.state_dict() for name, (method, _) in self._of_layers.items()}
        return self.method.state_dict() | prefixed(**own)

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        self.method.load_state_dict({name: value for name, value in tensors.items() if not name.startswith("layers.")})
        for name, (method, _) in self._of_layers.items():
            method.load_state_dict(group_of(tensors, name))

    def _methods(self) -> list[Method]:
        return [self.method, *(method for method, _ in self._of_layers.values())]

    def _prepared(self, result: LossAndGradient) -> LossAndGradient:
        if result.mask & ~self.mask:
            result = result._replace(mask=result.mask & self.mask)
        drop_rounding(result.gradient, result.mask, self._layout, self.normed_biases)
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


def drop_rounding(gradient: Tensor, mask: int, layout: Layout, normed_biases: Sequence[tuple[int, int]]) -> None:
    """Such a bias has the gradient 0, but for rounding. Adam would make full steps of that, others for each cut.

    `gradient` may have a row for each of several models.
    """
    for pair in normed_biases:
        if all(mask >> number & 1 for number in pair):
            own, beside = (gradient.narrow(-1, layout.offsets[number], layout.length(number)) for number in pair)
            limit = beside.abs().amax(-1, keepdim=True) * (_ROUNDING * torch.finfo(gradient.dtype).eps)
            own.masked_fill_(own.abs().amax(-1, keepdim=True) < limit, 0)


def _following(own: Rates, main: Method, now: Rates) -> Rates:
    """Scale a layer optimizer's rate and decay as the main one's are scaled now."""
    lr = now.lr / main.rates.lr if main.rates.lr else 1.0
    decay = now.weight_decay / main.rates.weight_decay if main.rates.weight_decay else 1.0
    return Rates(own.lr * lr, own.momentum, own.weight_decay * decay)


def _norms(parts: Sequence[Tensor]) -> list[Tensor]:
    return [torch.linalg.vector_norm(part, dtype=torch.float64) for part in parts]


def _joined(norms: Sequence[Tensor]) -> float:
    """The last bit of `math.hypot` differs between Python's versions."""
    return math.sqrt(math.fsum(own * own for own in map(float, norms)))


def _clip_norm(parts: Sequence[Tensor], limit: float) -> None:
    norms = _norms(parts)
    factor: Tensor | float
    if norms and not norms[0].is_cpu:  # reading the norm would wait for the GPU
        factor = (limit / (torch.linalg.vector_norm(torch.stack(norms)) + 1e-6)).nan_to_num(1).clamp(max=1)
    else:
        factor = limit / (_joined(norms) + 1e-6)
        if factor >= 1 or math.isnan(factor):
            return
    for part in parts:
        part.mul_(factor)


def rule_of(config: Config) -> tuple[Rule, Rates]:
    """Return a built-in rule, and the rates that it is configured with."""
    settings = config.optimizer.settings
    momentum = settings["betas"][0] if "betas" in settings else settings.get("momentum", 0.0)
    rates = Rates(settings.pop("lr"), momentum, settings.pop("weight_decay"))
    return RULES[config.optimizer.name](**settings), rates


def _method(config: Config, torch_class: Any, groups: Groups, layout: Layout, weights: Tensor) -> Method:
    name, part = config.optimizer.name, config.optimizer.part
    if name in RULES:
        return BuiltInMethod(*rule_of(config), groups, layout, weights)
    settings = dict(part.args) if part else config.optimizer.settings
    if name == "cg":
        return ConjugateGradients(settings["max_iter"], settings["weight_decay"], groups, layout, weights)
    use = closure_use(torch_class, part) if part else "line search"
    conflict = next(closure_conflicts(config, is_line_search=use == "line search"), None)
    if use and conflict:
        raise InputError(conflict, "optimizer")
    if use != "line search":
        factory = factory_of(torch_class, settings)
        return TorchOptimizerAdapter.of(factory, groups, layout, weights, with_closure=use is not None)
    decay = settings.pop("weight_decay", 0.0)
    if part is None:
        # Torch rounds this limit down, which ends a step of two iterations after the first.
        settings["max_eval"] = math.ceil(1.25 * settings["max_iter"])
    return ClosureMethod(factory_of(torch_class or torch.optim.LBFGS, settings), decay, groups, layout, weights)
