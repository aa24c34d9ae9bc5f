"""Which parameters the config's patterns and layer rules pick, and what the rules say of each."""

import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from parallel_trainer.config.optimization import LayerRule
from parallel_trainer.config.schema import Config
from parallel_trainer.optim.method import Factors
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing


class Owned(NamedTuple):
    """A parameter, in one of the places that hold it."""

    name: str
    layer: nn.Module
    parameter: nn.Parameter

    @property
    def is_bias(self) -> bool:
        return "bias" in self.name.rpartition(".")[2]


def owned_parameters(model: nn.Module) -> list[Owned]:
    return [
        Owned(name, layer, parameter)
        for prefix, layer in model.named_modules(remove_duplicate=False)
        for name, parameter in layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
    ]


def uncompiled(name: str) -> str:
    """Return a parameter's name without the wrappers that `torch.compile` puts into it."""
    return name.replace("_orig_mod.", "")


def matching(patterns: Iterable[str], names: Iterable[str], key: str) -> set[str]:
    """Return the names that a pattern matches, itself or as the layer that holds them."""
    names, matched = list(names), set()
    for pattern in patterns:
        found = [
            name
            for name in names
            if any(fnmatch.fnmatchcase(n, p) for n in (name, uncompiled(name)) for p in (pattern, f"{pattern}.*"))
        ]
        if not found:
            raise InputError(f'"{pattern}" in {key} matches nothing. The names are: {listing(names, limit=20)}.', key)
        matched.update(found)
    return matched


def picks(config: Config, model: nn.Module, effect: str) -> Iterator[tuple[Any, list[Owned]]]:
    """For each rule that sets the key `effect`, in order, yield that value and the parameters that it picks."""
    for index, rule in enumerate(config.layers):
        value = getattr(rule, effect)
        if value is not None:
            yield value, _picked(rule, model, f"layers.{index}")


def by_parameter(config: Config, model: nn.Module, effect: str) -> dict[nn.Parameter, Any]:
    return {owned.parameter: value for value, picked in picks(config, model, effect) for owned in picked}


def phase_parameters(config: Config, model: nn.Module) -> list[list[nn.Parameter]]:
    """Return the parameters that each phase trains."""
    named = dict(model.named_parameters(remove_duplicate=False))
    picked = (matching(phase.layers, named, f"phases.{at}.layers") for at, phase in enumerate(config.phases))
    return [list(dict.fromkeys(named[name] for name in named if name in names)) for names in picked]


def factors_of(config: Config, model: nn.Module, parameters: Sequence[nn.Parameter]) -> list[Factors]:
    lr, gradient, decay = (by_parameter(config, model, f"{name}_factor") for name in Factors._fields)
    if config.optimizer.caffe_biases:
        places = owned_parameters(model)
        by_name = {owned.name: owned.parameter for owned in places}
        for bias in (owned for owned in places if owned.is_bias):
            weight = by_name.get("weight".join(bias.name.rsplit("bias", 1)), bias.parameter)
            gradient.setdefault(bias.parameter, 2 * gradient.get(weight, 1.0))
            decay.setdefault(bias.parameter, 0.0)
    return [Factors(lr.get(one, 1.0), gradient.get(one, 1.0), decay.get(one, 1.0)) for one in parameters]


def _picked(rule: LayerRule, model: nn.Module, key: str) -> list[Owned]:
    found = owned_parameters(model)
    if rule.name is not None:
        names = matching([rule.name], (owned.name for owned in found), key)
        found = [owned for owned in found if owned.name in names]
    if rule.type is not None:
        inside = {owned.parameter for owned in found}
        layers = [
            layer
            for layer in model.modules()
            if fnmatch.filter((kind.__name__ for kind in type(layer).__mro__), rule.type)
            and not inside.isdisjoint(layer.parameters())
        ]
        if rule.index is not None:
            layers = layers[rule.index - (rule.index > 0) :][:1] if abs(rule.index) <= len(layers) else []
        within = {inner for layer in layers for inner in layer.modules()}
        found = [owned for owned in found if owned.layer in within]
    if rule.parameters is not None:
        found = [owned for owned in found if owned.is_bias == (rule.parameters == "bias")]
    if not found:
        layers_by_name = {o.name.rpartition(".")[0]: type(o.layer).__name__ for o in owned_parameters(model)}
        known = listing((f"{name} ({kind})" for name, kind in layers_by_name.items()), limit=20)
        raise InputError(f"The rule matches no parameter. The layers are: {known}. Correct or remove it.", key)
    return found
