"""How the time of `init`'s config for a table grows with its rows."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import CLI, print_table, python


def _table(rows: int) -> pd.DataFrame:
    """Eight numbers with gaps, and categories of 6 and of 200 labels. The classes overlap."""
    draw = np.random.default_rng(0)
    x, few, many = draw.normal(size=(rows, 8)), draw.integers(6, size=rows), draw.zipf(1.3, rows) % 200
    odds = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + few / 3 + np.cos(many) - 2
    table = pd.DataFrame(np.where(draw.random(x.shape) < 0.02, np.nan, x)).add_prefix("x")
    words = np.array(["".join(own) for own in draw.choice(list("abcdefgh"), (200, 6))])
    return table.assign(few=words[few], many=words[many], y=(odds > draw.logistic(size=rows)).astype(int))


def run(scratch: Path, repeats: int) -> None:
    seconds = {}
    for rows in (5000, 50_000):
        _table(rows).to_csv(scratch / f"{rows}.csv", index=False)
        config = python(CLI, "init", f"{rows}.csv", "--target", "y", "--json", cwd=scratch)[0]["config"]
        seconds[rows] = python(CLI, "sweep", config, "--json", cwd=scratch)[1]
    print_table(
        ["Rows", "Seconds", "Ratio"], [[n, f"{t:.1f}", f"{t / seconds[5000]:.1f}×"] for n, t in seconds.items()]
    )
