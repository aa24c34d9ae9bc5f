"""Where a run's progress is reported: the display, the log and the callbacks."""

from parallel_trainer.execution.model_copies import ModelCopies
from parallel_trainer.interface.events import Callback, Emit, Event, Message, Notice, WithModel, call_back, describe
from parallel_trainer.storage.folder import RunFolder
from parallel_trainer.storage.kept_warnings import keep_warnings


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
        call_back(self.callbacks, event, self.emit, model)
