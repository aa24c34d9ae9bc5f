"""An assessment's charts."""

from collections.abc import Iterator
from typing import NamedTuple

from matplotlib.axes import Axes

from parallel_trainer.analysis.charts import chart, short_label
from parallel_trainer.interface.assessment import Assessment, Estimate
from parallel_trainer.support.text import plain_text

_CURVES = {  # the title, the axes, and whether the diagonal is a reference
    "roc": ("ROC curve", "1 − specificity", "sensitivity", True),
    "precision_recall": ("Precision against recall", "recall", "precision", False),
    "predicted": ("Predicted against true", "true", "predicted", True),
    "residuals": ("Residuals", "predicted", "true − predicted", False),
}
_MOST_BARS = 15
_GREY, _BLUE = "#8b949e", "#1f77b4"


class Drawn(NamedTuple):
    name: str  # of its file
    title: str
    axes: Axes


def figures(found: Assessment) -> Iterator[Drawn]:
    """Save each before the next is taken, while its style holds."""
    score = found.score
    sides = {name: own.metrics[score.metric] for name, own in found.baselines.items() if score.metric in own.metrics}
    if sides:
        with chart(height=0.8 + 0.3 * len(sides)) as axes:
            _intervals(axes, {"network": Estimate(score.value, score.low, score.high), **sides}, score.metric)
            yield Drawn("baselines", "The network and the baselines, with 95% intervals", axes)
    for name, lines in found.curves.items():
        title, across, up, has_diagonal = _CURVES[name]
        with chart() as axes:
            points = {"linestyle": "", "marker": ".", "markersize": 3, "alpha": 0.5}
            style = points if name in ("predicted", "residuals") else {"linewidth": 1.2}
            drawn = [axes.plot(line["x"], line["y"], **style)[0] for line in lines.values()]
            if has_diagonal or name == "residuals":
                start = min(min(line["x"]) for line in lines.values())
                axes.axline(
                    (start, start * has_diagonal), slope=has_diagonal, color=_GREY, linewidth=0.8, linestyle=":"
                )
            if len(lines) > 1:
                labels = list(map(short_label, lines))
                axes.legend(drawn, labels, frameon=False, fontsize=7, loc="center left", bbox_to_anchor=(1, 0.5))
            axes.set(xlabel=across, ylabel=up, **{"ylim": (-0.02, 1.02)} if name == "precision_recall" else {})
            yield Drawn(name.replace("_", "-"), title, axes)
    if found.calibration:
        with chart() as axes:
            x, y, weights = (
                [own[key] for own in found.calibration.bins] for key in ("predicted", "observed", "weight")
            )
            axes.plot([0, 1], [0, 1], color=_GREY, linewidth=0.8, linestyle=":")
            axes.plot(x, y, linewidth=1.2)
            axes.scatter(x, y, [6 + 80 * weight / max(weights) for weight in weights], clip_on=False)
            axes.set(xlabel="predicted probability", ylabel="observed share")
            yield Drawn("calibration", "Calibration; a larger dot has more rows", axes)
    for number, groups in enumerate(found.subgroups.values(), 1):
        with chart(height=1 + 0.22 * len(groups)) as axes:
            _intervals(
                axes, {name: own.get(score.metric, Estimate(None)) for name, own in groups.items()}, score.metric
            )
            yield Drawn(f"subgroups-{number}", f"{score.metric}, with 95% intervals", axes)
    if bars := list(found.importance.items())[:_MOST_BARS]:
        with chart(height=max(2, 0.8 + 0.16 * len(bars))) as axes:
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
    axes.set_yticks(range(len(names)), list(map(short_label, names)))
    axes.set(xlabel=plain_text(label), ylim=(len(names) - 0.5, -0.5))
