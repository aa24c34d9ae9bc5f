"""Where a run's progress is reported: the display, the log and the callbacks.

A callback that asks for the model gets one that is built anew, so it can do to it what it likes.
"""

import functools
import sys
from collections.abc import Callable

import cloudpickle
from torch import nn

from parallel_trainer.data.folds import FoldId
from parallel_trainer.execution.plan import Job, Plan
from parallel_trainer.interface.events import Callback, Emit, Event, Message, Notice, WithModel, call_back, describe
from parallel_trainer.processes.fresh_interpreter import pickled
from parallel_trainer.storage.files.tensors import from_bytes, read_weights
from parallel_trainer.storage.run.folder import RunFolder, keep_warnings
from parallel_trainer.support import user_code
from parallel_trainer.support.errors import InputError


class Reporter:
    def __init__(self, emit: Emit) -> None:
        self.folder: RunFolder | None = None
        self.callbacks: list[Callback] = []
        self.copies: ModelCopies | None = None  # if a callback, here or in the caller's process, asks for the model
        self._display = emit
        self._unlogged: list[str] = []
        self._said: set[str] = set()
        self._warnings: list[str] = []
        self._keeper: RunFolder | None = None

    def say(self, text: str) -> None:
        self.emit(Notice(text))

    def warn(self, text: str) -> None:
        self.emit(Notice(text, warning=True))

    def keep_warnings(self, folder: RunFolder) -> None:
        """Keep the warnings so far with the run, and all that follow."""
        keep_warnings(folder, preparation=self._warnings)
        self._keeper = folder

    def keep_log(self, folder: RunFolder) -> None:
        self.folder = folder
        for line in self._unlogged:
            folder.log(line)

    def emit(self, message: Message) -> None:
        if isinstance(message, Notice):
            if message.text in self._said:  # every fold of a sweep may have the same thing to say
                return
            self._said.add(message.text)
            if message.warning and not message.passing:
                self._warnings.append(message.text)
                if self._keeper is not None:
                    keep_warnings(self._keeper, training=[message.text])
        event = message.event if isinstance(message, WithModel) else message
        if isinstance(event, Notice) or (isinstance(event, Event) and event.kind != "step"):
            (self.folder.log if self.folder else self._unlogged.append)(describe(event))
        if not isinstance(event, Event):
            self._display(event)
            return
        weights = message.model if isinstance(message, WithModel) else None
        model = self.copies.maker(event, weights) if self.copies else None
        self._display(self.copies.for_the_caller(event, model, self.emit) if self.copies and model else event)
        with user_code.paused():
            call_back(self.callbacks, event, self.emit, model)


Maker = Callable[[], nn.Module]


class ModelCopies:
    def __init__(self, plan: Callable[[], Plan], caller_wants_them: bool) -> None:
        """`plan` gives the one that has all trials so far."""
        self._fold = functools.lru_cache(32)(lambda trial, fold: plan().fold(Job(trial, fold)))
        self._named_files, self._caller_wants_them = plan().experiment.loader.files, caller_wants_them
        self._is_bag: Callable[[Job], bool] = lambda job: plan().is_bag(job)
        self._has_no_model = bool(plan().trials[1].config.fit)

    def maker(self, event: Event, weights: bytes | None) -> Maker | None:
        """Return None for a fold that has ended without a model, or with several."""
        path = event.result and event.result.weights
        if (
            (weights is None and path is None)
            or self._has_no_model
            or self._is_bag(Job(event.trial, FoldId.parse(event.label)))
        ):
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
            fix = "Name that callback in the config's `callbacks`, which are called where the model is built."
            emit(Notice(f"The model cannot be pickled for a callback: {error.__context__}. {fix}", True, passing=True))
            return event
