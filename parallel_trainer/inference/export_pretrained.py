"""Writes each fold's Hugging Face or PEFT model as a folder that `from_pretrained` reads."""

from pathlib import Path
from typing import Any

from parallel_trainer.config.built_in import OF_THE_LOSS
from parallel_trainer.inference.export_proof import sample_rows
from parallel_trainer.inference.saved_models import SavedModels
from parallel_trainer.storage.files.atomic import storing
from parallel_trainer.support import private_api
from parallel_trainer.support.errors import InputError


def write_pretrained(saved: SavedModels, output: Path) -> dict[str, Any]:
    collate, classes = saved.config.data.collate, saved.preprocessing.targets.classes
    held = getattr(saved.loader.function(collate, "data.collate"), "__dict__", {}) if collate else {}
    processors = [value for value in held.values() if _can_save(value)]  # such as a tokenizer
    for model, _, module in saved.as_modules(sample_rows(saved).source):
        if not _can_save(module):
            raise InputError(
                f"--format huggingface needs a model that has save_pretrained, and a {type(module).__name__} has none. "
                "Have the factory return the Hugging Face or PEFT model itself, or leave --format out."
            )
        for name in [name for name in private_api.own_parameters(module) if name.startswith(OF_THE_LOSS)]:
            delattr(module, name)
        whole: Any = module
        base = whole.get_base_model() if hasattr(whole, "peft_config") else whole
        if (
            classes
            and isinstance(classes[0], str)
            and getattr(getattr(base, "config", None), "num_labels", None) == len(classes)
        ):
            base.config.id2label, base.config.label2id = dict(enumerate(classes)), {c: i for i, c in enumerate(classes)}
        with storing(folder := output / f"fold-{model.fold}"):
            for savable in [whole, *[base.config] * (base is not whole), *processors]:
                savable.save_pretrained(folder)
    return {
        "format": "huggingface",
        "pretrained": {"class": _path_of(whole), "base": None if base is whole else _path_of(base)},
    }


def _can_save(value: Any) -> bool:
    return callable(getattr(value, "save_pretrained", None))


def _path_of(model: Any) -> str:
    return f"{type(model).__module__}:{type(model).__qualname__}"
