"""What a run tells whoever is watching, and the plain lines that say it."""

import copy
import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from parallel_trainer.interface.results import FoldResult, HistoryLine, MetricValues, StepLine
from parallel_trainer.support import user_code
from parallel_trainer.support.text import fold_name

_FORMS = (1e9, ".3e"), (1e3, ",.0f"), (10, ".2f"), (1e-3, ".4f"), (0, ".3e")  # of a score, by its size


class Notice(NamedTuple):
    text: str
    warning: bool = False
    passing: bool = False  # it is about this command's processes, and not about the result, so it is not kept


class Printed(NamedTuple):
    """A line that a `fit` has printed."""

    trial: int
    fold: str
    text: str


class Planned(NamedTuple):
    """Training is about to begin."""

    folds: int
    several_trials: bool
    metric: str = "loss"  # that ranks the trials


class Paused(NamedTuple):
    """A fold waits: at a rung to be ranked, or as a member for the rest of its bag."""

    trial: int
    fold: str


class Advance(NamedTuple):
    """How far a fold has come. Sent a few times a second."""

    trial: int
    fold: str
    epoch: int
    epochs: int
    steps: int
    total_steps: int
    loss: float | None
    unit: str = "batches"  # that a step is of


@dataclass(frozen=True)
class Event:
    """What a callback is given after each epoch, fold and logged step. An event may repeat after a crash."""

    kind: Literal["epoch", "fold", "step"]
    run: Path
    trial: int
    fold: int | Literal["all"]
    nested_fold: int | None
    settings: Mapping[str, Any]
    """The trial's values from `grid` and `search`."""
    epoch: int
    history: HistoryLine | None = None
    """After an epoch: its line of history.jsonl."""
    result: FoldResult | None = None
    """After a fold."""
    step: StepLine | None = None
    """With `logging.every_steps`: a line of steps.jsonl."""
    member: int | None = None
    """With `split.bag`, the one whose epoch or step it is."""

    @property
    def label(self) -> str:
        return fold_name(self.fold, self.nested_fold, self.member)


class WithModel(NamedTuple):
    """An event for callbacks of which some ask for the model."""

    event: Event
    model: bytes  # from a fold, its weights; for the API's caller, the pickled module


Message = Notice | Printed | Planned | Paused | Advance | Event | WithModel
Emit = Callable[[Message], None]
Callback = Callable[..., object]
"""`f(event)`, or `f(event, model)`."""


def wants_model(callback: Callback) -> bool:
    """A parameter with a default, as in `lambda event, model=net: …`, is the user's own affair."""
    with suppress(TypeError, ValueError, KeyError):
        return inspect.signature(callback).parameters["model"].default is inspect.Parameter.empty
    return False


def call_back(callbacks: Iterable[Callback], event: Event, emit: Emit, model: Callable[[], Any] | None = None) -> None:
    """Give each callback a copy of the event and, if it asks, a `model()`; without one, it is passed over.

    One that raises is reported, and training goes on.
    """
    for callback in callbacks:
        try:
            with user_code.paused():
                if not wants_model(callback):
                    callback(copy.deepcopy(event))
                elif model is not None:
                    callback(copy.deepcopy(event), model=model())
        except Exception:
            text = f"A callback failed, and training goes on.\n{traceback.format_exc().rstrip()}"
            emit(Notice(text, warning=True, passing=True))


def name_fold(trial: int, fold: object, several_trials: bool) -> str:
    return f"trial {trial} fold {fold}" if several_trials else f"fold {fold}"


def describe(message: Notice | Event) -> str:
    if isinstance(message, Notice):
        return f"Warning: {message.text}" if message.warning else message.text
    name = name_fold(message.trial, message.label, bool(message.settings))
    if line := message.history:
        words = [f"{name} epoch {message.epoch}:", format_metrics(line["train"], "train ")]
        words += [format_metrics(line["validation"] or {}), "" if line["lr"] is None else f"lr {line['lr']:.3g}"]
        if line["regime"] > 1:
            words.append(f"regime {line['regime']}")
        words.append(_format_seconds(line["seconds"]))
        if line["best"] and line["lr"] is not None:
            words.append("*")
        return "  ".join(filter(None, words))
    result = message.result
    assert result is not None
    if result.error:
        return f"{name} failed: {result.error}"
    if result.status == "pruned":
        return f"{name} was pruned after epoch {result.epochs}"
    values = filter(None, [format_metrics(result.metrics or {}), format_metrics(result.test_metrics or {}, "test ")])
    after = f" after epoch {result.epochs}" if result.epochs else ""
    return "  ".join([f"{name} finished{after}:", *values, f"fingerprint {result.fingerprint}"])


def _format_seconds(seconds: Mapping[str, float]) -> str:
    text = f"{seconds['total']:.2f} s"
    if "step_total" in seconds:
        total, reading, computing = (1000 * seconds[f"step_{name}"] for name in ("total", "reading", "computing"))
        text += f" ({total:.1f} ms a step: {reading:.1f} reading, {computing:.1f} computing)"
    return f"{text}, {seconds['left']:.0f} s left" if "left" in seconds else text


def format_metrics(values: MetricValues, prefix: str = "") -> str:
    return "  ".join(f"{prefix}{name} {format_metric(value)}" for name, value in values.items())


def format_metric(value: float | None, spread: float | None = None) -> str:
    if value is None:
        return "undefined"
    form = next(form for least, form in _FORMS if (abs(value) or 1) >= least or not least)
    return f"{value:{form}}" if spread is None else f"{value:{form}} ± {spread:{form}}"
