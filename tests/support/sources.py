"""Loads data in the test's own process, as a config would."""

import pytest

from parallel_trainer.config.schema import Config
from parallel_trainer.data.loading import load_source
from parallel_trainer.parts.loader import PartLoader
from parallel_trainer.support.errors import InputError


def load(file, **keys):
    config = Config.model_validate({"data": {"path": file.name, **keys}, "model": "mlp"})
    return load_source(config, PartLoader(file.parent))


def refusal(file, **keys):
    with pytest.raises(InputError) as raised:
        load(file, **keys)
    return str(raised.value)
