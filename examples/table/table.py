"""Writes a made-up competition's train.csv and test.csv, cross-validates, and writes submission.csv."""

from pathlib import Path

import numpy as np
import pandas as pd

import parallel_trainer as pt

HERE = Path(__file__).parent


def write_tables() -> None:
    chance, rows = np.random.default_rng(0), 1500
    table = pd.DataFrame({"policy": [f"P{number:05d}" for number in range(rows)]})
    table["age"], table["region"] = chance.integers(18, 80, rows), chance.choice(["north", "south", "coast"], rows)
    risk = (45 - table["age"]) / 10 + 2 * (table["region"] == "coast") - 1
    table["exposure"], table["claim"] = chance.uniform(0.1, 1, rows).round(2), (chance.logistic(size=rows) < risk) * 1
    table["age"] = table["age"].mask(chance.random(rows) < 0.05)
    table[:1200].to_csv(HERE / "train.csv", index=False)
    table[1200:].drop(columns=["exposure", "claim"]).to_csv(HERE / "test.csv", index=False)


if __name__ == "__main__":
    write_tables()
    scores = pt.predict(pt.sweep(HERE / "table.yaml"), HERE / "test.csv")
    pd.DataFrame({"policy": scores.ids, "claim": scores.probabilities[:, 1]}).to_csv("submission.csv", index=False)
