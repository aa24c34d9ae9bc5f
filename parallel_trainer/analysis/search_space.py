"""A sweep's scores against each of the settings that it varied."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from parallel_trainer.config.keys import format_value
from parallel_trainer.config.trials import Distribution, Sweep
from parallel_trainer.interface.results import Candidate, RunResult
from parallel_trainer.storage.run.folder import RunFolder

_EDGE = 0.1  # of a range
_LOG_RATIO = 30  # listed values that span more are drawn on a log scale


class Setting(NamedTuple):
    key: str
    values: list[Any]  # of each candidate
    bounds: tuple[float, float] | None  # None unless all values are numbers
    is_log: bool
    is_listed: bool  # only these values could be tried


def varied_settings(run: RunFolder, ranking: list[Candidate]) -> Iterator[Setting]:
    search = Sweep.model_validate(run.record.get("sweep", {})).search
    for key in ranking[0].settings if ranking else ():
        values = [candidate.settings[key] for candidate in ranking]
        if len(set(map(format_value, values))) > 1:
            yield _setting(key, values, search.space.get(key) if search else None)


def _setting(key: str, values: list[Any], space: Distribution | None) -> Setting:
    if space and (bounds := space.uniform or space.log_uniform or space.integer):
        return Setting(key, values, (bounds[0], bounds[1]), space.log_uniform is not None, is_listed=False)
    possible = space.choice if space and space.choice else values
    if not all(type(value) in (int, float) for value in possible):
        return Setting(key, values, None, is_log=False, is_listed=True)
    low, high = min(possible), max(possible)
    return Setting(key, values, (low, high), low > 0 and high / low > _LOG_RATIO, is_listed=True)


def edge_warnings(run: RunFolder, result: RunResult) -> Iterator[str]:
    """Of two values, each is an edge; and nothing lies below a rate or a weight of 0."""
    if not result.ranking or result.ranking[0].rank is None:
        return
    for key, values, bounds, is_log, is_listed in varied_settings(run, result.ranking):
        if bounds is None or len(set(values)) < 3:
            continue
        low, high, best = map(math.log if is_log else float, (*bounds, values[0]))
        share, margin = (best - low) / (high - low), 0 if is_listed else _EDGE
        if end := "upper" if share >= 1 - margin else "lower" if share <= margin and bounds[0] != 0 else None:
            yield (
                f"The winner's {key}, {format_value(values[0])}, is at the {end} edge of its range, "
                f"{bounds[0]:g} to {bounds[1]:g}. A better value may lie beyond it: widen the range."
            )
