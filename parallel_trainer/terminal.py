"""A run's progress on stderr: live on a terminal or in a notebook, and plain lines elsewhere.

Users' text is never taken as markup.
"""

import re
import sys
import time
from collections.abc import Iterable
from typing import Self

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from parallel_trainer.config.built_in import LOGGED
from parallel_trainer.interface.events import (
    Advance,
    Event,
    Message,
    Notice,
    Paused,
    Planned,
    Printed,
    WithModel,
    describe,
    format_metric,
    name_fold,
)
from parallel_trainer.support.text import plain_text

_REFRESH_SECONDS = 0.1
_QUIET_SECONDS = 10.0  # between the plain lines of a sweep's epochs, or of one long epoch
_MOST_BARS = 16
_FRAMES = re.compile(r"Traceback \(most recent call last\):\n(?:  .*\n)+")


class _Bars(Progress):
    """Folds in their order, whichever began first."""

    def get_renderables(self) -> Iterable[RenderableType]:
        yield self.make_tasks_table(sorted(self.tasks, key=lambda task: task.fields["place"]))


class Display:
    """Call it with each message. It has no thread of its own, so the coordinator stays safe to fork."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, soft_wrap=True)
        self._bars: Progress | None = None
        self._plan = Planned(1, False)
        self._overall: TaskID | None = None
        self._tasks: dict[tuple[int, str], TaskID] = {}
        self._first_seen: dict[tuple[int, str], tuple[float, int]] = {}
        self._shares: dict[tuple[int, str], float] = {}
        self._tracebacks: set[str] = set()
        self._scores: dict[tuple[int, str], str] = {}
        self._shown_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bars is not None:
            self._bars.stop()

    def __call__(self, message: Message) -> None:
        if isinstance(message, Planned):
            self._begin(message)
        elif isinstance(message, Advance):
            self._advance(message)
        elif isinstance(message, Notice):
            self._print(describe(message), "yellow" if message.warning else "")
        elif isinstance(message, Printed):
            name = name_fold(message.trial, message.fold, self._plan.several_trials)
            self._print(f"{name} | {message.text}" if self._plan.folds > 1 else message.text)
        elif isinstance(message, Paused):
            self._end_fold((message.trial, message.fold))
        elif isinstance(message, WithModel):
            self(message.event)
        elif message.result is None:
            self._end_epoch(message)
        elif message.result.status != "pruned":  # their rung has a line
            self._end_fold((message.trial, message.label))
            self._print(self._without_repeated_traceback(describe(message)), "red" if message.result.error else "")

    def _begin(self, plan: Planned) -> None:
        """A search begins anew at each rung."""
        self._plan = plan
        if self._bars is not None:
            self._bars.stop()
        self._overall, self._tasks, self._first_seen, self._shares = None, {}, {}, {}
        if not (self._console.is_jupyter or (sys.stderr.isatty() and not self._console.is_dumb_terminal)):
            return
        self._bars = _Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            TimeRemainingColumn(),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        if plan.folds > 1:
            self._overall = self._bars.add_task(f"{plan.folds} folds", total=plan.folds, detail="", place=())
        self._bars.start()

    def _advance(self, step: Advance) -> None:
        key, now = (step.trial, step.fold), time.monotonic()
        since, first_steps = self._first_seen.setdefault(key, (now, step.steps))
        rate = (step.steps - first_steps) / (now - since) if now > since else 0.0
        title = f"{name_fold(*key, self._plan.several_trials)} epoch {step.epoch}/{step.epochs}"
        loss = "" if step.loss is None and step.unit == "epochs" else f"  loss {format_metric(step.loss)}"
        detail = f"{rate:.1f} {step.unit}/s{loss}{self._scores.get(key, '')}"
        self._shares[key] = step.steps / step.total_steps
        if self._bars is None:
            if rate > 0 and self._waited(_QUIET_SECONDS):
                self._print(
                    f"{title}: {self._shares[key]:.0%}  {detail}  {(step.total_steps - step.steps) / rate:.0f} s left"
                )
            return
        if key not in self._tasks and len(self._tasks) < _MOST_BARS:
            place = step.trial, *map(int, re.findall(r"\d+", step.fold))
            self._tasks[key] = self._bars.add_task(
                title, total=step.total_steps, completed=step.steps, detail="", place=place
            )
        if key in self._tasks:
            self._bars.update(self._tasks[key], description=title, completed=step.steps, detail=detail)
        self._refresh(self._bars)

    def _end_epoch(self, event: Event) -> None:
        if event.history is None:  # of a step
            return
        if values := event.history["validation"]:
            name = self._plan.metric if self._plan.metric in values else next(iter(values))
            title = name.removeprefix(LOGGED) if name.startswith(LOGGED) else f"validation {name}"
            self._scores[event.trial, event.label] = f"  {title} {format_metric(values[name])}"
        if self._bars is None and (self._plan.folds == 1 or self._waited(_QUIET_SECONDS)):
            self._print(describe(event))

    def _end_fold(self, key: tuple[int, str]) -> None:
        self._shares[key] = 1.0
        if self._bars is not None:
            if key in self._tasks:
                self._bars.remove_task(self._tasks.pop(key))
            self._refresh(self._bars)

    def _without_repeated_traceback(self, text: str) -> str:
        """A broken model fails every fold of a search in the same place."""
        found = _FRAMES.search(text)
        if found is None:
            return text
        is_new = found[0] not in self._tracebacks
        self._tracebacks.add(found[0])
        return text if is_new else text.replace(found[0], "in the same place, with ")

    def _refresh(self, bars: Progress) -> None:
        if self._waited(_REFRESH_SECONDS):
            if self._overall is not None:
                bars.update(self._overall, completed=sum(self._shares.values()))
            bars.refresh()
            self._shown_at = time.monotonic()

    def _waited(self, seconds: float) -> bool:
        return time.monotonic() - self._shown_at >= seconds

    def _print(self, text: str, style: str = "") -> None:
        if self._bars is None:
            print(plain_text(text), file=sys.stderr, flush=True)
        else:
            self._console.print(Text(plain_text(text), style))
        self._shown_at = time.monotonic()
