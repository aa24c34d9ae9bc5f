"""The charts of `report` and `assess`. They are embedded as images, which cannot run a script, whatever labels say."""

import base64
import io
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from parallel_trainer.config.keys import format_value
from parallel_trainer.interface.assessment import Assessment, Estimate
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
_CURVES = {  # the title, the axes, and whether the diagonal is a reference
    "roc": ("ROC curve", "1 − specificity", "sensitivity", True),
    "precision_recall": ("Precision against recall", "recall", "precision", False),
    "predicted": ("Predicted against true", "true", "predicted", True),
    "residuals": ("Residuals", "predicted", "true − predicted", False),
}
_MOST_BARS = 15
_GREY, _BLUE, _DARK = "#8b949e", "#1f77b4", "#1c2024"
_BESIDE: Any = {"frameon": False, "fontsize": 7, "loc": "center left", "bbox_to_anchor": (1, 0.5)}
_DASHES = ("--", ":", "-.")

Group = Literal["train", "validation"]


class Setting(NamedTuple):
    """One that a sweep varied."""

    key: str
    values: list[Any]  # of each candidate
    bounds: tuple[float, float] | None  # None unless all values are numbers
    is_log: bool
    is_listed: bool  # only these values could be tried


class Drawn(NamedTuple):
    name: str  # of its file
    title: str
    axes: Axes


def learning_curves(histories: Mapping[str, list[HistoryLine]], name: str, groups: Mapping[Group, str]) -> str:
    """Draw one value of the history against the epoch, with a colour for each fold. `groups` has their titles."""
    with _chart() as axes:
        named = {}
        for (fold, lines), group in itertools.product(histories.items(), groups):
            points = [(line["epoch"], (line[group] or {}).get(name)) for line in lines if line[group]]
            if not points:
                continue
            epochs, values = np.array(points, dtype=float).reshape(-1, 2).T
            style = {"linewidth": 1.2, "marker": "." if len(points) < 3 else None, "color": _colour(fold, histories)}
            named[f"fold {fold}"] = Line2D([], [], color=style["color"], linewidth=1.2)  # type: ignore[arg-type]
            axes.plot(epochs, values, "--" if group == "train" and len(groups) > 1 else "-", **style)  # type: ignore[arg-type]
        axes.set(xlabel="epoch", ylabel=plain_text(name))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        named = named if len(histories) <= _MOST_NAMED else {}
        if len(groups) > 1:
            named |= {
                title: Line2D([], [], color=_DARK, linestyle="--" if own == "train" else "-")
                for own, title in groups.items()
            }
        if named:
            axes.legend(named.values(), named, **_BESIDE)
        return embedded(axes)


def _colour(fold: str, folds: Iterable[str]) -> str:
    """A fold has one colour in all charts, whichever folds they leave out."""
    return _DARK if fold == "all" else f"C{[other for other in folds if other != 'all'].index(fold) % 10}"


def step_curves(logs: Mapping[str, list[StepLine]], name: str) -> str:
    """Draw one value of steps.jsonl, with a line for each fold."""
    with _chart() as axes:
        for fold, lines in logs.items():
            points = [(line["step"], line[name]) for line in lines if name in line]
            steps, values = np.array(points[:: 1 + len(points) // _MOST_POINTS], dtype=float).reshape(-1, 2).T
            axes.plot(steps, values, label=f"fold {fold}", linewidth=0.8, marker="." if len(points) < 3 else None)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if len(logs) <= _MOST_NAMED:
            axes.legend(frameon=False, ncols=1 + (len(logs) > 5))
        return embedded(axes)


def score_by_setting(setting: Setting, ranking: Sequence[Candidate]) -> str:
    """Draw each candidate's mean against its value of one setting. The ranking's first is the winner."""
    texts = [plain_text(format_value(value)) for value in setting.values]
    names = list(dict.fromkeys(texts))
    places = setting.values if setting.bounds else list(map(names.index, texts))
    with _chart() as axes:
        for rung in sorted({candidate.pruned_at for candidate in ranking if candidate.pruned_at}):
            pruned = [(x, c.pruned_score) for x, c in zip(places, ranking, strict=True) if c.pruned_at == rung]
            axes.plot(*zip(*pruned, strict=True), "o", markersize=4, fillstyle="none", label=f"pruned at epoch {rung}")
        ranked = [(x, c.mean) for x, c in zip(places, ranking, strict=True) if c.rank]
        if ranked:
            axes.plot(*zip(*ranked, strict=True), "o", markersize=4, color=_DARK, label="finished")
            axes.plot(*zip(*ranked[:1], strict=True), "*", markersize=12, color="#d62728", label="winner")
        if not setting.bounds:
            labels = _told_apart(names)
            slant: Any = {"rotation": 25, "ha": "right"} if sum(map(len, labels)) > 2 * _MOST_LETTERS else {}
            axes.set_xticks(range(len(names)), labels, **slant)
        elif setting.is_log and (ratio := setting.bounds[1] / setting.bounds[0]) >= 10:  # or no tick might lie inside
            axes.set(xscale="log", xlim=(setting.bounds[0] / ratio**0.05, setting.bounds[1] * ratio**0.05))
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if ratio < 100 else (1,)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set(xlabel=plain_text(setting.key), ylabel=plain_text(ranking[0].metric))
        axes.legend(**_BESIDE)
        return embedded(axes)


def _told_apart(names: list[str]) -> list[str]:
    """Shorten names by what they all begin with. Any that would still look alike are numbered."""
    alike = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    shared = re.sub(r"\w*$", "", names[0][: len(list(alike))]) if max(map(len, names)) > _MOST_LETTERS else ""
    labels = [_short_label(f"…{name.removeprefix(shared)}" if shared else name) for name in names]
    return labels if len(set(labels)) == len(labels) else [f"{at}: {label}" for at, label in enumerate(labels, 1)]


def assessment_charts(found: Assessment) -> Iterator[Drawn]:
    """Save each before the next is taken, while its style holds."""
    score = found.score
    sides = {name: own.metrics[score.metric] for name, own in found.baselines.items() if score.metric in own.metrics}
    if sides:
        with _chart(height=0.8 + 0.3 * len(sides)) as axes:
            _intervals(axes, {found.noun: Estimate(score.value, score.low, score.high), **sides}, score.metric)
            yield Drawn("baselines", f"The {found.noun} and the baselines, with 95% intervals", axes)
    for name, lines in found.curves.items():
        title, across, up, has_diagonal = _CURVES[name]
        with _chart() as axes:
            points = {"linestyle": "", "marker": ".", "markersize": 3, "alpha": 0.5}
            style = points if name in ("predicted", "residuals") else {"linewidth": 1.2}
            drawn = [axes.plot(line["x"], line["y"], **style)[0] for line in lines.values()]
            labels = list(lines) if len(lines) > 1 else [found.noun]
            others = {own: baseline.roc for own, baseline in found.baselines.items() if baseline.roc and name == "roc"}
            if others and len(lines) > 1 and found.roc:
                drawn += axes.plot(found.roc["x"], found.roc["y"], color=_DARK, linewidth=1.6)
                labels.append("all together")
            for at, line in enumerate(others.values()):
                colour = _DARK if len(lines) > 1 else f"C{at + 1}"
                drawn += axes.plot(line["x"], line["y"], _DASHES[at % 3], color=colour, linewidth=1)
            labels += others
            if has_diagonal or name == "residuals":
                start = min(min(line["x"]) for line in lines.values())
                slope = 1 if has_diagonal else 0
                axes.axline((start, start * slope), slope=slope, color=_GREY, linewidth=0.8, linestyle=":")
            if len(labels) > 1:
                axes.legend(drawn, list(map(_short_label, labels)), **_BESIDE)
            axes.set(xlabel=across, ylabel=up)
            if name == "precision_recall":
                axes.set_ylim(-0.02, 1.02)
            yield Drawn(name.replace("_", "-"), title, axes)
    if found.calibration:
        with _chart() as axes:
            each = {found.noun: found.calibration}
            each |= {n: own.calibration for n, own in found.baselines.items() if own.calibration and own.roc}
            each |= {"calibrated": found.calibrated.calibration} if found.calibrated else {}
            axes.plot([0, 1], [0, 1], color=_GREY, linewidth=0.8, linestyle=":")
            drawn = []
            for at, (name, own) in enumerate(each.items()):
                x, y, weights = ([one[key] for one in own.bins] for key in ("predicted", "observed", "weight"))
                is_ours = name not in found.baselines
                drawn += axes.plot(
                    x, y, "-" if is_ours else _DASHES[(at - 1) % 3], color=f"C{at}", linewidth=1.2 if is_ours else 1
                )
                if is_ours:
                    axes.scatter(x, y, [6 + 80 * weight / max(weights) for weight in weights], f"C{at}", clip_on=False)
            if len(each) > 1:
                axes.legend(drawn, list(map(_short_label, each)), **_BESIDE)
            axes.set(xlabel="predicted probability", ylabel="observed share")
            yield Drawn("calibration", "Calibration; a larger dot has more rows", axes)
    for number, groups in enumerate(found.subgroups.values(), 1):
        with _chart(height=1 + 0.22 * len(groups)) as axes:
            _intervals(
                axes, {name: own.get(score.metric, Estimate(None)) for name, own in groups.items()}, score.metric
            )
            yield Drawn(f"subgroups-{number}", f"{score.metric}, with 95% intervals", axes)
    if found.importance:
        bars = list(found.importance.items())[:_MOST_BARS]
        with _chart(height=max(2, 0.8 + 0.16 * len(bars))) as axes:
            axes.barh(
                range(len(bars)), [own["mean"] for _, own in bars], xerr=[own["std"] for _, own in bars], ecolor=_GREY
            )
            _name_rows(axes, [name for name, _ in bars], f"how much worse {found.importance_metric} gets")
            yield Drawn("importance", "Permutation importance", axes)


def _intervals(axes: Axes, estimates: dict[str, Estimate], metric: str) -> None:
    for at, own in enumerate(estimates.values()):
        if own.low is not None and own.high is not None:
            axes.plot([own.low, own.high], [at, at], color=_BLUE, linewidth=1.5)
        if own.value is not None:
            axes.plot(own.value, at, "o", color=_BLUE, markersize=5)
    _name_rows(axes, list(estimates), metric)


def _name_rows(axes: Axes, names: list[str], label: str) -> None:
    axes.set_yticks(range(len(names)), list(map(_short_label, names)))
    axes.set(xlabel=plain_text(label), ylim=(len(names) - 0.5, -0.5))


def _short_label(text: str) -> str:
    text = " ".join(plain_text(text).split())
    return text if len(text) <= _MOST_LETTERS else f"{text[: _MOST_LETTERS - 1]}…"


@contextmanager
def _chart(height: float = 3.0) -> Iterator[Axes]:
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
