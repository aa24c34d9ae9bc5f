"""A small study: patients with three visits each, row weights, a column of text, and gaps."""

import numpy as np
import pandas as pd

VISITS = {
    "data": {
        "path": "visits.csv",
        "targets": "outcome",
        "groups": "patient",
        "weights": "weight",
        "id": "visit",
        "normalize": "standard",
    },
    "metrics": ["roc_auc"],
    "split": {"folds": 4},
    "train": {"epochs": 6, "batch_size": 32},
    "evaluation.shard_size": 256,
}


def visits(rows=180):
    draw = np.random.default_rng(0)
    table = pd.DataFrame(draw.normal(size=(rows, 3)).round(3), columns=["age", "dose", "noise"])
    table["site"], table["patient"] = draw.choice(["east", "north", "west"], rows), np.arange(rows) // 3
    risk = 2 * table.dose + table.age + (table.site == "east") - 0.8
    table["outcome"] = np.where(draw.logistic(size=rows) < risk, "yes", "no")
    table["age"] = table.age.mask(np.arange(rows) % 15 == 0)
    return table.assign(weight=draw.integers(1, 4, rows), visit=[f"v{number}" for number in range(rows)])
