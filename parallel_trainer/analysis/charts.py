"""The report's charts, as SVG images to embed. An image cannot run a script, whatever its labels say."""

import base64
import io
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from parallel_trainer.analysis.search_space import Setting
from parallel_trainer.config.keys import format_value
from parallel_trainer.interface.results import Candidate, HistoryLine, StepLine
from parallel_trainer.support.text import plain_text

_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "parallel-trainer",
    "pdf.fonttype": 42,
    "axes.axisbelow": True,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
}
_MOST_NAMED = 10
_MOST_POINTS = 3000
_MOST_LETTERS = 24


def learning_curves(
    histories: Mapping[str, list[HistoryLine]], group: Literal["train", "validation"], figure: str
) -> str:
    """Draw one figure of the history against the epoch, with a line for each fold."""
    with chart() as axes:
        for fold, lines in histories.items():
            if not (points := [(line["epoch"], figures.get(figure)) for line in lines if (figures := line[group])]):
                continue
            epochs, values = np.array(points, dtype=float).reshape(-1, 2).T
            style = {"linewidth": 1.2, "marker": "." if len(points) < 3 else None, "color": _colour(fold, histories)}
            axes.plot(epochs, values, label=f"fold {fold}", **style)  # type: ignore[arg-type]
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if len(histories) <= _MOST_NAMED:
            axes.legend(frameon=False, ncols=1 + (len(histories) > 5))
        return embedded(axes)


def _colour(fold: str, folds: Iterable[str]) -> str:
    """A fold has one colour in all charts, whichever folds they leave out."""
    return "#1c2024" if fold == "all" else f"C{[other for other in folds if other != 'all'].index(fold) % 10}"


def step_curves(logs: Mapping[str, list[StepLine]], figure: str) -> str:
    """Draw one figure of steps.jsonl, with a line for each fold."""
    with chart() as axes:
        for fold, lines in logs.items():
            points = [(line["step"], line[figure]) for line in lines if figure in line]
            steps, values = np.array(points[:: 1 + len(points) // _MOST_POINTS], dtype=float).reshape(-1, 2).T
            axes.plot(steps, values, label=f"fold {fold}", linewidth=0.8, marker="." if len(points) < 3 else None)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if len(logs) <= _MOST_NAMED:
            axes.legend(frameon=False, ncols=1 + (len(logs) > 5))
        return embedded(axes)


def score_by_setting(setting: Setting, ranking: Sequence[Candidate]) -> str:
    """Draw each candidate's mean against its value of one setting. The ranking's first is the winner."""
    places = (
        setting.values
        if setting.bounds
        else [plain_text(format_value(value))[:_MOST_LETTERS] for value in setting.values]
    )
    with chart() as axes:
        for rung in sorted({candidate.pruned_at for candidate in ranking if candidate.pruned_at}):
            pruned = [(x, c.pruned_score) for x, c in zip(places, ranking, strict=True) if c.pruned_at == rung]
            axes.plot(*zip(*pruned, strict=True), "o", markersize=4, fillstyle="none", label=f"pruned at epoch {rung}")
        if ranked := [(x, c.mean) for x, c in zip(places, ranking, strict=True) if c.rank]:
            axes.plot(*zip(*ranked, strict=True), "o", markersize=4, color="#1c2024", label="finished")
            axes.plot(*zip(*ranked[:1], strict=True), "*", markersize=12, color="#d62728", label="winner")
        if setting.is_log:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set(xlabel=plain_text(setting.key), ylabel=plain_text(ranking[0].metric))
        axes.legend(frameon=False, fontsize=7)
        return embedded(axes)


def short_label(text: str) -> str:
    text = " ".join(plain_text(text).split())
    return text if len(text) <= _MOST_LETTERS else f"{text[: _MOST_LETTERS - 1]}…"


@contextmanager
def chart(height: float = 3.0) -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # that the font lacks; a browser takes its own
        yield Figure(figsize=(4.6, height), layout="constrained").subplots()


def image(axes: Axes, kind: str) -> bytes:
    """Return the chart as "svg" or "pdf", with no date in it."""
    content, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(content, format=kind, metadata={"Date" if kind == "svg" else "CreationDate": None})
    return content.getvalue()


def embedded(axes: Axes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(image(axes, "svg")).decode()
