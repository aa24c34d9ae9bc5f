"""Where a run's progress is reported: the display, the log and the callbacks."""

from parallel_trainer.interface.events import Callback, Emit, Event, Message, Notice, call_back, describe
from parallel_trainer.runs.folder import RunFolder


class Reporter:
    def __init__(self, emit: Emit) -> None:
        self.folder: RunFolder | None = None
        self.callbacks: list[Callback] = []
        self._display = emit
        self._unlogged: list[str] = []
        self._said: set[str] = set()

    def say(self, text: str) -> None:
        self.emit(Notice(text))

    def warn(self, text: str) -> None:
        self.emit(Notice(text, warning=True))

    def keep_log(self, folder: RunFolder) -> None:
        self.folder = folder
        for line in self._unlogged:
            folder.log(line)

    def emit(self, message: Message) -> None:
        if isinstance(message, Notice):
            if message.text in self._said:  # every fold of a sweep may have the same thing to say
                return
            self._said.add(message.text)
        if isinstance(message, Notice | Event):
            (self.folder.log if self.folder else self._unlogged.append)(describe(message))
        self._display(message)
        if isinstance(message, Event):
            call_back(self.callbacks, message, self.emit)
