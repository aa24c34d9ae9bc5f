"""Guesses, for `init`, which arrays or columns are inputs, targets, groups and ids. Every guess is said aloud."""

import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from parallel_trainer.config.data import Data
from parallel_trainer.data.formats import images
from parallel_trainer.data.formats.open import ArrayFile
from parallel_trainer.data.inputs import MAX_CATEGORIES, Input, default_columns, looks_like_codes, unfit_as_categories
from parallel_trainer.data.targets import Targets
from parallel_trainer.runtime.table import Column, Table
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing

_TARGET_WORDS = {"y", "target", "targets", "label", "labels", "class", "outcome", "response"}
_INPUT_WORDS = {"x", "data", "input", "inputs", "image", "images", "features"}
_GROUP_WORDS = set("group subject patient participant speaker person animal user customer clip donor mouse mrn".split())
_SURE_ID_WORDS = {"id", "ids", "uuid", "guid"}
_ID_WORDS = _SURE_ID_WORDS | {"no", "nr", "nbr", "index", "idx"}
_FEWEST_GROUPS, _MOST_LEVELS = 5, 20
_HELD_OUT_WORDS = {"test", "val", "valid", "validation"}
_JOINED_ID = re.compile(f"(?i)^({'|'.join(sorted(_GROUP_WORDS))})id$")
_SAMPLE_ROWS, _MOST_COLUMNS = 2000, 500  # of the search for a column that gives the target away


@dataclass
class Roles:
    settings: dict[str, Any]
    """Keys of the config's `data` section."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def guess_roles(file: ArrayFile, data: Data) -> Roles:
    """Fill in what `data` does not set itself."""
    return _table_roles(file.table, data) if file.table else _array_roles(file, data)


def giveaways(entry: Input, targets: Targets, labelled: np.ndarray) -> list[str]:
    """Return the columns from which alone a small tree predicts unseen rows almost without error."""
    from sklearn.metrics import balanced_accuracy_score, r2_score
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    if entry.categories is None or targets.values is None or targets.values.ndim > 1 or len(entry.values) < 20:
        return []
    rows = np.random.default_rng(0).permutation(labelled)[:_SAMPLE_ROWS]
    fitted, scored, truth = rows[::2], rows[1::2], targets.values
    tree = DecisionTreeClassifier if targets.classes else DecisionTreeRegressor
    score = balanced_accuracy_score if targets.classes else r2_score
    found = []
    with warnings.catch_warnings(action="ignore"):
        for at, name in enumerate(entry.names[:_MOST_COLUMNS]):
            column = entry.values[:, [at]].clip(-1e30, 1e30)
            model = tree(max_leaf_nodes=64, random_state=0).fit(column[fitted], truth[fitted])
            if score(truth[scored], model.predict(column[scored])) >= 0.99:
                found.append(name)
    return found


def _table_roles(table: Table, data: Data) -> Roles:
    roles, given = Roles({}), data.model_fields_set
    if table.verbatim:
        return roles
    if "targets" in given:
        targets = [
            name if name in table.vectors else table.column(name, "data.targets").name for name in data.target_names
        ]
    else:
        targets = _guess_targets(table)
        roles.warnings.append(f"The target is taken to be {_quoted(targets)}. If it is not, run init with --target.")
    roles.settings["targets"] = targets if len(targets) > 1 else targets[0]
    if "inputs" in given:
        return roles
    excluded, categorical, pictures = list(data.exclude), list(data.categorical), []
    candidates = default_columns(table, data.model_copy(update=roles.settings))
    plain = [table.columns[name] for name in candidates if name not in categorical]
    repeating = {
        own.name: own.labels()
        for own in plain
        if (_names_a_unit(own.name) or _holds_serial_names(own) or _repeats_as_units_do(own, targets[0], plain))
        and not images.lists_images(own)
    }
    _choose_groups(repeating, data, roles)
    for column in plain:
        name = column.name
        if images.lists_images(column):
            pictures.append(name)
        elif name == roles.settings.get("groups"):
            continue
        elif _is_id(column) and not (data.id or "id" in roles.settings):
            roles.settings["id"] = name
            roles.notes.append(f'"{name}" looks like an id, so it is not an input. It is copied to the predictions.')
        elif reason := _unfit(column):
            excluded.append(name)
            roles.notes.append(f'"{name}" is left out: it {reason}.')
        elif _has_many_strays(column):
            categorical.append(name)
            roles.notes.append(f'"{name}" has a few values, some of them text, so it is taken as categories.')
        elif looks_like_codes(column) and len(set(column.labels())) <= min(MAX_CATEGORIES, table.rows / 2):
            categorical.append(name)
            roles.notes.append(f'"{name}" looks like codes, so it is taken as categories.')
    taken = {*excluded, roles.settings.get("id"), roles.settings.get("groups")}
    if taken >= set(candidates):
        fix = "Add columns of numbers or categories, or read text with data.dataset."
        raise InputError(" ".join([f"No column of {table.files[0][0]} can be an input.", *roles.notes, fix]))
    if pictures:
        roles.notes = [note for note in roles.notes if note.startswith("Rows")]
        roles.notes.append(f'The input is the image that "{pictures[0]}" names. Other columns are left out.')
        roles.settings["inputs"] = pictures[0]
    else:
        roles.settings |= {key: names for key, names in (("exclude", excluded), ("categorical", categorical)) if names}
    return roles


def _guess_targets(table: Table) -> list[str]:
    columns = [
        column for name, column in table.columns.items() if name not in table.non_input_columns and not _is_id(column)
    ]
    columns = [column for column in columns if not images.lists_images(column)] or list(table.columns.values())
    if named := [column.name for column in columns if column.name.lower() in _TARGET_WORDS]:
        return named[-1:]
    flags = [column.name for column in columns if set(column.labels()) == {"0", "1"}]
    if 3 <= len(flags) < len(columns) / 2 and flags == [column.name for column in columns[-len(flags) :]]:
        return flags
    complete = [column for column in (columns[-1], columns[0]) if not column.missing.any()]
    classes = [c for c in complete if len(set(c.cells)) == 2 or (c.kind == "text" and not unfit_as_categories(c))]
    return [(classes or complete or columns[-1:])[0].name]


def _is_id(column: Column) -> bool:
    """Its values must be those of an id: nearly all different, and text or whole numbers."""
    numbers = None
    if column.kind == "number" and not len(column.strays):
        numbers = _numbers(column)
        if (numbers % 1).any():
            return False
    distinct = len(set(column.cells) if numbers is None or column.holds_codes else np.unique(numbers)) / len(
        column.cells
    )
    if distinct <= 0.9:
        return False
    last = _words(column.name)[-1:]
    if numbers is None:
        return bool(set(last) & _ID_WORDS)
    counts_off = distinct == 1 and len(numbers) >= 20 and np.ptp(numbers) == len(numbers) - 1
    # "No" and "index" name measurements too, which seldom rise from row to row.
    is_named = bool(set(last) & _SURE_ID_WORDS) or (
        bool(set(last) & _ID_WORDS) and (_names_groups(column.name) or (np.diff(numbers) >= 0).all())
    )
    is_long = not column.table.has_header and len(numbers) >= 20 and numbers.min() >= 10_000
    return bool(is_named or counts_off or is_long)


def _numbers(column: Column) -> np.ndarray:
    values = column.parsed(column.marks[0]) if column.cells.dtype == object else column.cells.astype(np.float64)
    return values[~column.missing]


def _choose_groups(candidates: Mapping[str, np.ndarray], data: Data, roles: Roles) -> None:
    """Rows with the same id belong together. Of several ids, the one is taken that holds the others."""
    if "groups" in data.model_fields_set:
        return
    named = {name: labels for name, labels in candidates.items() if _repeats_as_an_id(name, labels)}
    widest = [name for name, labels in named.items() if all(_lies_within(other, labels) for other in named.values())]
    if named and not widest:
        raise InputError(
            f"{_quoted(list(named))} each repeat as an id does, and rows with the same one may belong together. Run "
            "init with --set data.groups=NAME for the one that new rows will not share, or with data.groups=null."
        )
    if widest:
        roles.settings["groups"] = widest[0]
        roles.notes.append(
            f'Rows with the same "{widest[0]}" stay on one side of each split, and it is no input. If new rows will '
            "share its values, run init with --set data.groups=null."
        )


def _repeats_as_an_id(name: str, labels: np.ndarray) -> bool:
    """A few values of something called a group, or an id, are more likely categories."""
    present = labels[labels != ""]
    fewest = 3 if _names_groups(name) and "group" not in _words(name) else _FEWEST_GROUPS
    has_fractions = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", label) for label in set(present))
    return fewest <= len(set(present)) < len(present) and not has_fractions


def _holds_serial_names(column: Column) -> bool:
    """Tell many texts that differ in nothing but a number, such as "rec-017"."""
    names = set(column.cells[~column.missing]) if column.kind == "text" else set()
    stems = {re.sub(r"\d+", "0", name) for name in names}
    return len(names) > _MOST_LEVELS and len(stems) == 1 and stems.pop().count("0") == 1


def _repeats_as_units_do(column: Column, target: str, others: Sequence[Column]) -> bool:
    """Tell an id by its many values, each on a few rows: neighbours under a name such as "PTID", or with one target."""
    if column.kind != "text" and (column.kind != "number" or len(column.strays) or (_numbers(column) % 1).any()):
        return False
    values = column.cells[~column.missing] if column.kind == "text" else _numbers(column)
    _, first, which = np.unique(values, return_index=True, return_inverse=True)
    if not _MOST_LEVELS < len(first) <= 2 * len(values) / 3:
        return False
    if column.name.lower().endswith("id") and (column.kind == "text" or np.count_nonzero(np.diff(which)) < len(first)):
        return True
    if target not in column.table.columns:  # a column of lists
        return False

    def share_that_differs(other: Column) -> float:
        labels = other.labels()[~column.missing]
        return float(np.sum(labels != labels[first][which]) / (len(values) - len(first)))

    targets = column.table.columns[target].labels()[~column.missing][first]
    by_chance = 1 - np.square(np.unique(targets, return_counts=True)[1] / len(targets)).sum()
    if by_chance * (len(values) - len(first)) < 20 or share_that_differs(column.table.columns[target]) > by_chance / 10:
        return False
    # A measurement that decides the target gives its neighbours the same one, and copies of rows agree in all else.
    is_smooth = column.kind == "number" and np.mean(targets[1:] != targets[:-1]) < by_chance / 2
    return not is_smooth and any(share_that_differs(other) > 0.5 for other in others)


def _lies_within(small: np.ndarray, large: np.ndarray) -> bool:
    return len(set(zip(small, large, strict=True))) == len(set(small))


def _names_a_unit(name: str) -> bool:
    return _names_groups(name) or bool(set(_words(name)[-1:]) & _SURE_ID_WORDS)


def _names_groups(name: str) -> bool:
    """A plural, such as "customers", names a count."""
    words = set(_words(name)) - _ID_WORDS - {"name", "number", "code"}
    return len(words) == 1 and words <= _GROUP_WORDS


def _unfit(column: Column) -> str | None:
    if column.kind == "number" and not len(column.strays):
        distinct = len(np.unique(_numbers(column))) + int(column.missing.any())
    else:
        distinct = len(set(column.labels()))
    if distinct == 1:
        return "is empty" if column.missing.all() else "is the same in every row"
    is_whole = column.kind != "number" or not (np.nan_to_num(_numbers(column)) % 1).any()
    if _is_id(column) or (set(_words(column.name)[-1:]) & _SURE_ID_WORDS and distinct > 20 and is_whole):
        return "looks like an id"
    if _has_many_strays(column) and distinct > 20:
        return f'mixes numbers with text such as "{column.strays[0][:40]}"'
    return None if column.kind in ("number", "truth") else unfit_as_categories(column)


def _has_many_strays(column: Column) -> bool:
    """A few bad cells, or one word among many numbers, are for the user to correct; these are the column's nature."""
    is_common = len(column.strays) > max(2, len(column.cells) / 20)
    return is_common and (len(set(column.strays)) > 2 or len(set(column.cells)) <= 10)


def _array_roles(file: ArrayFile, data: Data) -> Roles:
    roles, given, shapes, refusals = Roles({}), data.model_fields_set, {}, []
    for name in sorted(file.names(), key=_likeliest_first):
        try:
            found = file.find(name, "data.path")
            shapes[name] = found.shape, found.dtype.kind != "U"
        except InputError as error:
            refusals.append(error)
    if not shapes:
        raise refusals[0] if refusals else InputError(f"{file.label} holds no arrays. Check that it is the right file.")
    targets = data.target_names
    if "targets" not in given:
        targets = [
            name
            for name in shapes
            if {word.rstrip("0123456789") for word in _words(name)} & _TARGET_WORDS and "names" not in name
        ][:1]
        if not targets:
            message = f"It is not clear which array of {file.label} is the target. Name it with --target."
            raise InputError(f"{message} It has: {listing(file.names(), limit=30)}.")
        if targets != ["y"]:
            roles.warnings.append(
                f"The target is taken to be {_quoted(targets)}. If it is not, run init with --target."
            )
    roles.settings["targets"] = targets if len(targets) > 1 else targets[0]
    if "inputs" in given:
        return roles
    shape = file.find(targets[0], "data.targets").shape
    rows = max(shape) if max(shape) == np.prod(shape) else shape[0]
    fitting = [n for n, (shape, numbers) in shapes.items() if numbers and rows in shape and n not in targets]
    fitting.sort(
        key=lambda name: (
            not {word.rstrip("0123456789") for word in _words(name)} & _INPUT_WORDS,
            -np.prod(shapes[name][0]),
        )
    )
    if not fitting:
        raise (
            refusals[0]
            if refusals
            else InputError(f'{file.label} has no other array with the {rows:,} rows of "{targets[0]}".')
        )
    roles.settings = {"inputs": fitting[0], **roles.settings}
    axis = shapes[fitting[0]][0].index(rows)
    if axis and "row_axis" not in given:
        roles.settings["row_axis"] = {fitting[0]: axis}
    others = [name for name, (shape, _) in shapes.items() if shape[0] == rows and name not in (fitting[0], *targets)]
    repeating = {}
    for name in list(others):
        with suppress(InputError):
            if np.prod(shapes[name][0]) != rows:
                continue
            labels = file.read(name, "data.path").astype(str).reshape(-1)
            if _words(name)[-1:] in (["lengths"], ["length"]) and len(shapes[fitting[0]][0]) == 3:
                roles.settings["inputs"] = [fitting[0], name]
                others.remove(name)
            elif set(_words(name)[-1:]) & _ID_WORDS and len(set(labels)) == rows:
                roles.settings.setdefault("id", name)
            elif _names_a_unit(name.removesuffix("s")):  # an array of them is often named in the plural
                repeating[name] = labels
    _choose_groups(repeating, data, roles)
    if unused := [
        name for name in others if name not in (*roles.settings.values(), data.groups, data.id, data.weights)
    ]:
        roles.notes.append(f"Not used: {_quoted(unused)}.")
    return roles


def _likeliest_first(name: str) -> tuple[bool, int]:
    return bool(set(_words(name)) & _HELD_OUT_WORDS), len(_words(name))


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+\d*(?![a-z])|[A-Z]?[a-z]+\d*", _JOINED_ID.sub(r"\1_id", name))]


def _quoted(names: Sequence[str]) -> str:
    return listing(f'"{name}"' for name in names)
