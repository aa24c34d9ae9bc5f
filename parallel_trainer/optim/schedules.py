"""Learning-rate schedules, as pure functions of the step, so that they need no state."""

import math
from collections.abc import Callable

from parallel_trainer.config.optimization import Schedule

# Each maps the share of the run that has passed since the warm-up to a factor on the learning rate.
_SHAPES: dict[str, Callable[[float], float]] = {
    "fixed": lambda share: 1.0,
    "linear": lambda share: 1.0 - share,
    "cosine": lambda share: (1.0 + math.cos(math.pi * share)) / 2,
}


def lr_factor(schedule: Schedule | None, steps_taken: int, total_steps: int) -> float:
    """Return the factor on the learning rate for the next step."""
    if schedule is None:
        return 1.0
    warmup_steps = round(schedule.warmup * total_steps)
    if steps_taken < warmup_steps:
        return (steps_taken + 1) / warmup_steps
    return _SHAPES[schedule.name]((steps_taken - warmup_steps) / (total_steps - warmup_steps))
