"""The report's charts, as SVG images to embed. An image cannot run a script, whatever its labels say."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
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
from parallel_trainer.text import plain_text

_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "parallel-trainer",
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
    with _chart() as axes:
        for fold, lines in histories.items():
            points = [(line["epoch"], figures.get(figure)) for line in lines if (figures := line[group])]
            epochs, values = np.array(points, dtype=float).reshape(-1, 2).T
            axes.plot(epochs, values, label=f"fold {fold}", linewidth=1.2, marker="." if len(points) < 3 else None)
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if len(histories) <= _MOST_NAMED:
            axes.legend(frameon=False, ncols=1 + (len(histories) > 5))
        return _embedded(axes)


def step_curves(logs: Mapping[str, list[StepLine]], figure: str) -> str:
    """Draw one figure of steps.jsonl, with a line for each fold."""
    with _chart() as axes:
        for fold, lines in logs.items():
            points = [(line["step"], line[figure]) for line in lines if figure in line]
            steps, values = np.array(points[:: 1 + len(points) // _MOST_POINTS], dtype=float).reshape(-1, 2).T
            axes.plot(steps, values, label=f"fold {fold}", linewidth=0.8, marker="." if len(points) < 3 else None)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if len(logs) <= _MOST_NAMED:
            axes.legend(frameon=False, ncols=1 + (len(logs) > 5))
        return _embedded(axes)


def score_by_setting(setting: Setting, ranking: Sequence[Candidate]) -> str:
    """Draw each candidate's mean against its value of one setting. The ranking's first is the winner."""
    places = (
        setting.values
        if setting.bounds
        else [plain_text(format_value(value))[:_MOST_LETTERS] for value in setting.values]
    )
    with _chart() as axes:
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
        return _embedded(axes)


def residuals(predictions: np.ndarray, targets: np.ndarray) -> str:
    with _chart() as axes:
        shown = slice(None, None, -(-predictions.size // _MOST_POINTS))
        predicted, actual = predictions.reshape(-1)[shown], targets.reshape(-1)[shown]
        axes.axhline(0, color="#555555", linewidth=0.8)
        axes.plot(predicted, actual - predicted, ".", markersize=3, alpha=0.5)
        axes.set(xlabel="prediction", ylabel="target minus prediction")
        return _embedded(axes)


@contextmanager
def _chart() -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE):
        yield Figure(figsize=(4.6, 3.0), layout="constrained").subplots()


def _embedded(axes: Axes) -> str:
    svg, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
