"""A sentence on what a run predicts, from which data and by which model, for its report and its exports."""

from collections.abc import Sequence
from pathlib import Path

from parallel_trainer.config.data import Data
from parallel_trainer.config.keys import format_settings
from parallel_trainer.config.schema import Config
from parallel_trainer.config.sections import Part, is_object
from parallel_trainer.storage.results.summary import seed_groups
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.text import counted, listing


def description(run: RunFolder, trials: Sequence[int]) -> str:
    config, settings = run.config(trials[0]), len(seed_groups(run, trials))
    model = _name(config.fit or config.model, with_arguments=settings == 1)
    if settings > 1:
        model = f"{counted(settings, 'setting')} of a search, led by {model}"
    elif len(trials) > 1:
        model += f", with {len(trials)} seeds"
    if config.data.preprocess:
        model += f", after {_name(config.data.preprocess, with_arguments=settings == 1)}"
    return f"This predicts {_targets(config.data)} from {_inputs(config)}, by {model}."


def _name(part: Part, *, with_arguments: bool) -> str:
    name = f"the built-in {part.name}" if part.is_built_in else part.name.strip("<>").rpartition("/")[2]
    return f"{name} ({format_settings(part.args)})" if part.args and with_arguments else name


def _targets(data: Data) -> str:
    names = listing(data.target_names) if data.target_names and not data.dataset else "each row's target"
    if data.classes and len(data.classes) > 1:
        return (
            f"{names} ({data.classes[0]} or {data.classes[1]})"
            if len(data.classes) == 2
            else f"{names} (one of {listing(data.classes)})"
        )
    return names


def _inputs(config: Config) -> str:
    data, names = config.data, config.data.input_names
    if data.dataset:
        return f"the items of {_name(data.dataset, with_arguments=False)}"
    files = listing("the data given in Python" if is_object(path) else Path(path).name for path in data.paths)
    if config.sequences or data.images.size:
        return f"the {'frames' if config.sequences else 'images'} of {files}"
    return f"{listing(names) if len(names) <= 4 else counted(names, 'column')} of {files}"
