"""Copies of a fold's model for callbacks. They are built anew, so a callback can do to them what it likes."""

import functools
import sys
from collections.abc import Callable

import cloudpickle
from torch import nn

from parallel_trainer import user_code
from parallel_trainer.data.splitting.folds import FoldId
from parallel_trainer.errors import InputError
from parallel_trainer.experiment.prepare import Experiment
from parallel_trainer.interface.events import Emit, Event, Notice, WithModel
from parallel_trainer.processes.fresh_interpreter import pickled
from parallel_trainer.storage.tensor_files import from_bytes
from parallel_trainer.storage.weight_files import read_weights

Maker = Callable[[], nn.Module]


class ModelCopies:
    def __init__(self, experiment: Experiment, *, caller_wants_them: bool) -> None:
        self._fold = functools.lru_cache(32)(experiment.fold)
        self._named_files, self._caller_wants_them = experiment.loader.files, caller_wants_them

    def maker(self, event: Event, weights: bytes | None) -> Maker | None:
        """Return None for a fold that has ended without a model."""
        path = event.result and event.result.weights
        if weights is None and path is None:
            return None

        def make() -> nn.Module:
            tensors = read_weights(path) if path else from_bytes(weights or b"")
            epoch = (event.result and event.result.reported_epoch) or event.epoch
            return self._fold(event.trial, FoldId.parse(event.label)).trained_model(tensors, epoch)

        return make

    def for_the_caller(self, event: Event, make: Maker, emit: Emit) -> Event | WithModel:
        if not self._caller_wants_them:
            return event
        for module in list(sys.modules.values()):  # the caller cannot import what the config names by its path
            if user_code.user_file(module) in self._named_files.values():
                cloudpickle.register_pickle_by_value(module)
        try:
            return WithModel(event, pickled((make(),)))
        except InputError as error:
            cure = "Name that callback in the config's `callbacks`, which are called where the model is built."
            emit(Notice(f"The model cannot be pickled for a callback: {error.__context__}. {cure}", True, passing=True))
            return event
