"""A small study: patients with three visits each, row weights, a column of text, and gaps."""

import numpy as np
import pandas as pd
from sklearn.preprocessing import StandardScaler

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


def weighted_preprocessing(numbers, train, weights):
    """Fill and scale a frame by its rows `train`, each counted as often as its weight says."""
    medians = {}
    for name, column in numbers.loc[train].items():
        values, own = column.dropna().to_numpy(), np.asarray(weights)[column.notna()]
        lower, upper = (sign * np.quantile(sign * values, 0.5, weights=own, method="inverted_cdf") for sign in (1, -1))
        medians[name] = (lower + upper) / 2
    filled = numbers.fillna(medians)
    return StandardScaler().fit(filled.loc[train], sample_weight=weights).transform(filled)
