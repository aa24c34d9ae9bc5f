"""The three strategies: ready-made settings for Nesterov SGD that backs off through three regimes."""

from collections.abc import Mapping
from typing import Any

from parallel_trainer.config.keys import flatten, format_value, with_settings

# lr, its decay, momentum, its growth, and the later regimes' (lr, momentum)
_STRATEGIES = {
    1: (0.01, 1e-7, 0.5, 2e-7, [(5e-3, 0.7), (1e-3, 0.9), (1e-4, 0.999)]),
    2: (0.5, 1e-6, 0.7, 6e-7, [(5e-3, 0.9), (1e-3, 0.95), (1e-4, 0.999)]),
    3: (0.1, 0.0, 0.9, 0.0, [(1e-2, 0.95), (5e-3, 0.995), (1e-3, 0.999)]),
}


def with_strategy(document: Any) -> Any:
    """Return a config with the settings that its `strategy` stands for. Raises ValueError if it sets others."""
    number = document.get("strategy") if isinstance(document, Mapping) else None
    if type(number) is not int or number not in _STRATEGIES:
        return document
    lr, decay, momentum, growth, regimes = _STRATEGIES[number]
    optimizer = {"name": "sgd", "nesterov": True, "lr": lr, "momentum": momentum, "momentum_growth": growth}
    settings = flatten({"optimizer": optimizer, **({"schedule": {"name": "inv", "gamma": decay}} if decay else {})})
    settings["early_stopping.regimes"] = [{"lr": rate, "momentum": later} for rate, later in regimes]
    given = flatten(document)
    for key, value in settings.items():
        if (own := given.get(key, given.get(key.removesuffix(".name")))) not in (None, {}, value):
            raise ValueError(
                f"strategy {number} sets {key} to {format_value(value)}, but the config has {format_value(own)}. "
                "Remove that key, or remove strategy and list early_stopping.regimes yourself."
            )
    return with_settings(document, settings)
