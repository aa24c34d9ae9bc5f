"""Small made-up clips, for trying things out: squares drift over noise, and a label says which colours are in view."""

import numpy as np

_CLIPS, _FRAMES, _SIDE = 12, 40, 16


def generated_clips() -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return each clip's frames (time, 3, height, width) and labels (time, 3)."""
    rng = np.random.RandomState(0)  # the one generator whose stream NumPy promises to keep
    frames, labels = {}, {}
    for name in (f"clip-{number:02d}" for number in range(1, _CLIPS + 1)):
        frames[name] = rng.randint(128, size=(_FRAMES, 3, _SIDE, _SIDE)).astype(np.uint8)
        labels[name] = (rng.random_sample((_FRAMES // 5, 3)) < 0.3).repeat(5, axis=0).astype(np.uint8)
        corners = (rng.randint(-1, 2, size=(_FRAMES, 3, 2)).cumsum(axis=0) + _SIDE // 2).clip(2, _SIDE - 6)
        for time, colour in np.argwhere(labels[name]):
            top, left = corners[time, colour]
            frames[name][time, colour, top : top + 4, left : left + 4] += 100
    return frames, labels
