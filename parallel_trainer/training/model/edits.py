"""What the config does to a new model: ties, initial weights, one dropout rate, and frozen layers."""

import functools
import math
from collections.abc import Callable, Mapping

import torch
from torch import nn

from parallel_trainer.config.optimization import Init
from parallel_trainer.config.schema import Config
from parallel_trainer.runtime.weights import force_restarts, to_channels_last
from parallel_trainer.support import private_api
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing
from parallel_trainer.training.model.layer_rules import Owned, matching, owned_parameters, picks

_NIN_STD = 0.05


def edit_model(model: nn.Module, config: Config, seed_initialiser: Callable[[int], object]) -> None:
    """`seed_initialiser(n)` seeds the global generators for the n-th initialiser."""
    for names in config.model.tie:
        _tie(model, names)
    everything = [(config.model.init, owned_parameters(model))] if config.model.init else []
    with torch.no_grad():
        for number, (init, picked) in enumerate([*everything, *picks(config, model, "init")]):
            seed_initialiser(number)
            for owned in picked:
                _initialise(owned, init)
    if config.train.channels_last:
        to_channels_last(model)
    if config.model.dropout is not None:
        _force_dropout(model, config.model.dropout)
    steps = config.sequences.reinitialise_every if config.sequences else None
    if steps and not force_restarts(model, steps):
        message = "No layer of the model has an attribute reinitialise_every. Remove the setting."
        raise InputError(message, "sequences.reinitialise_every")
    layers = dict(model.named_modules(remove_duplicate=False))
    for name in matching(config.model.eval_mode, layers, "model.eval_mode"):
        keep_in_eval_mode(layers[name])
    _size_observers(model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in matching(config.model.frozen, parameters, "model.frozen"):
        parameters[name].requires_grad_(False)
    unfrozen_later = list(picks(config, model, "train_from_epoch"))
    if config.model.frozen_statistics is not False:
        named = {parameters[name] for name in matching(config.model.frozen, parameters, "model.frozen")}
        named |= {owned.parameter for _, picked in unfrozen_later for owned in picked}
        named |= {one for one in parameters.values() if config.model.frozen_statistics and not one.requires_grad}
        _freeze_statistics(layers, named)
    if not unfrozen_later and not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError("The model has no parameter to train. Check model.frozen and the model.", "model")


def keep_in_eval_mode(layer: nn.Module) -> None:
    """Put a layer in evaluation mode, and have it ignore later calls of `train`."""
    layer.eval()
    vars(layer)["train"] = lambda mode=True: layer


def _freeze_statistics(layers: Mapping[str, nn.Module], frozen: set[nn.Parameter]) -> None:
    """Have normalisation layers evaluate while they are frozen. One without weights goes by its parent."""
    for name, layer in layers.items():
        if getattr(layer, "running_mean", None) is not None and "train" not in vars(layer):
            weights = list(layer.parameters()) or list(layers[name.rpartition(".")[0]].parameters())
            if weights and frozen.issuperset(weights):
                vars(layer)["train"] = functools.partial(_train_unless_frozen, layer, weights)


def _train_unless_frozen(layer: nn.Module, weights: list[nn.Parameter], mode: bool = True) -> nn.Module:
    return type(layer).train(layer, mode and any(one.requires_grad for one in weights))


def keeps_statistics(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("train"), "func", None) is _train_unless_frozen


def _size_observers(model: nn.Module) -> None:
    """In quantization-aware training, a weight's observer gets its size from the first weight that it sees."""
    for layer in model.modules():
        observer = getattr(layer, "weight_fake_quant", None)
        if isinstance(observer, nn.Module):
            with torch.no_grad():
                observer(layer.weight)


def _tie(model: nn.Module, names: list[str]) -> None:
    places = {owned.name: owned for owned in owned_parameters(model)}
    first, *others = ([places[found] for found in sorted(matching([name], places, "model.tie"))] for name in names)
    for other in others:
        if [owned.parameter.shape for owned in other] != [owned.parameter.shape for owned in first]:
            shapes = (listing(f"{o.name} {tuple(o.parameter.shape)}" for o in side) for side in (first, other))
            raise InputError(f"{' cannot be tied to '.join(shapes)}. Tie parameters of equal shapes.", "model.tie")
        for owned, kept in zip(other, first, strict=True):
            setattr(owned.layer, owned.name.rpartition(".")[2], kept.parameter)


def _initialise(owned: Owned, init: Init) -> None:
    parameter = owned.parameter
    if init.name in ("he", "nin") and any("Norm" in kind.__name__ for kind in type(owned.layer).__mro__):
        return
    if init.bound is not None:
        parameter.uniform_(-init.bound, init.bound)
    elif owned.is_bias:
        parameter.fill_(init.bias)
    elif init.std is not None:
        parameter.normal_(0, init.std)
    elif parameter.ndim > 1:
        parameter.normal_(0, math.sqrt(2 / parameter[0].numel()) if init.name == "he" else _NIN_STD)
    if isinstance(owned.layer, nn.Embedding) and owned.layer.padding_idx is not None:
        parameter[owned.layer.padding_idx] = 0


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return each layer that has a rate of dropout, with the name of that attribute."""
    attributes = {private_api.dropout_class(): "p", nn.RNNBase: "dropout", nn.MultiheadAttention: "dropout"}
    return [(layer, name) for layer in model.modules() for kind, name in attributes.items() if isinstance(layer, kind)]


def _force_dropout(model: nn.Module, rate: float) -> None:
    places = dropout_rates(model)
    if not places:
        message = "The model has no dropout layer. Remove model.dropout; a built-in model takes model.args.dropout."
        raise InputError(message, "model.dropout")
    for layer, name in places:
        setattr(layer, name, rate)
