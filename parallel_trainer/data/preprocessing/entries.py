"""A fitted scaling or encoding as plain data, the way preprocessing.json holds it."""

from typing import Any

import numpy as np

from parallel_trainer.data.preprocessing.scaling import Scaling
from parallel_trainer.data.preprocessing.table_encoding import Encoding


def as_entry(scaling: Scaling | Encoding | None) -> dict[str, Any]:
    if isinstance(scaling, Encoding):
        return {
            "columns": _columns(scaling),
            **as_entry(scaling.scaling),
            **({"codes": True} if scaling.as_codes else {}),
        }
    entry: dict[str, Any] = {"mean": scaling and scaling.mean.tolist(), "std": scaling and scaling.std.tolist()}
    return entry | ({"lengths": scaling.lengths} if scaling and scaling.lengths else {})


def from_entry(entry: dict[str, Any]) -> Scaling | Encoding | None:
    mean, columns = entry["mean"], entry.get("columns")
    scaling = None if mean is None else Scaling(np.array(mean), np.array(entry["std"]), entry.get("lengths"))
    if columns is None:
        return scaling
    unseen = [set(column.get("unseen", ())) for column in columns]
    seen = [
        label not in own for column, own in zip(columns, unseen, strict=True) for label in column.get("categories", ())
    ]
    return Encoding(
        [column["name"] for column in columns],
        {column["name"]: column["categories"] for column in columns if "categories" in column},
        np.array([column["fill"] for column in columns if "fill" in column]),
        scaling,
        np.array(seen, bool),
        entry.get("codes", False),
    )


def _columns(encoding: Encoding) -> list[dict[str, Any]]:
    fills, seen = iter(encoding.fill.tolist()), iter(encoding.seen.tolist())
    return [
        {"name": name, "categories": labels, "unseen": [label for label in labels if not next(seen)]}
        if (labels := encoding.categories.get(name))
        else {"name": name, "fill": next(fills)}
        for name in encoding.columns
    ]
