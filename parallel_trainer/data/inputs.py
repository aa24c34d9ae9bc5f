"""Reads what `data.inputs` names: one input for each argument of the model."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from parallel_trainer.config.data import Channels, Data, Images, InputType
from parallel_trainer.config.schema import Config
from parallel_trainer.data.formats import images
from parallel_trainer.data.formats.open import ArrayFile
from parallel_trainer.data.row_metadata import check_rows, spelling_variants
from parallel_trainer.runtime import cells
from parallel_trainer.runtime.arrays import LENGTHS, check_finite
from parallel_trainer.runtime.preprocessing import (
    Categories,
    Encoding,
    Scaling,
    fit_encoding,
    fit_padded_scaling,
    fit_scaling,
    widths,
)
from parallel_trainer.runtime.table import Column, Table, category_indices
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import listing, suggest

MAX_CATEGORIES = 1000
MAX_CODES = 1_000_000

_KEY = "data.inputs"
_FEW_CATEGORIES = 20
_POSTAL = re.compile(r"(zip|post(al)?)[ _-]?code|zip|plz", re.IGNORECASE)


@dataclass(frozen=True)
class Input:
    names: list[str]  # an array, or the columns of a matrix
    values: np.ndarray
    type: InputType
    categories: Categories | None = None  # None unless these are columns
    lengths: np.ndarray | None = None  # if the rows were padded
    as_codes: bool = False  # its columns are all categories, for embeddings

    @property
    def is_float(self) -> bool:
        return self.type == "float"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a row as the model gets it."""
        if self.categories is None or self.as_codes:
            return self.values.shape[1:]
        return (sum(widths(self.names, self.categories)),)

    @property
    def layout(self) -> np.ndarray | None:
        """How many categories each column has, if any has some: their indices mean nothing without it."""
        return np.array([len(self.categories.get(name, ())) for name in self.names]) if self.categories else None

    def fit(
        self,
        rows: np.ndarray,
        channels: Channels,
        weights: np.ndarray | None,
        *,
        normalize: bool,
        keeps_nan: bool = False,
    ) -> Scaling | Encoding | None:
        """`weights` are those of all rows."""
        weights, scales = None if weights is None else weights[rows], normalize and self.is_float
        if self.categories is not None:
            return fit_encoding(
                self.values[rows],
                self.names,
                self.categories,
                weights,
                normalize=scales,
                as_codes=self.as_codes,
                keeps_nan=keeps_nan,
            )
        if not scales:
            return None
        if self.lengths is not None:
            return fit_padded_scaling(self.values[rows], self.lengths[rows], self.names[0] + LENGTHS, weights)
        return fit_scaling(self.values, rows, channels, weights)

    def comparable(self, rows: slice) -> np.ndarray:
        """Return rows as a matrix, with a category as a number that stands for its label in any table."""
        matrix = self.values[rows].reshape(len(self.values[rows]), -1)
        if not self.categories:
            return matrix
        matrix = matrix.astype(np.float64)
        for at, name in enumerate(self.names):
            if name in self._label_numbers:
                matrix[:, at] = self._label_numbers[name][matrix[:, at].astype(np.int64)]
        return matrix

    @functools.cached_property
    def _label_numbers(self) -> dict[str, np.ndarray]:
        """Of 24 bits, which float32 holds. The last is for an unknown label."""
        return {
            name: np.array([*(xxhash.xxh32_intdigest(label.encode(errors="replace")) >> 8 for label in labels), -1])
            for name, labels in (self.categories or {}).items()
        }


class Inputs:
    """The inputs, the settings that followed from the data, and the warnings for the user."""

    def __init__(self, file: ArrayFile, config: Config, *, other_rows: bool) -> None:
        self._file, self._data, self._other_rows = file, config.data, other_rows
        self._fold_column = config.split.column
        self._embeds = config.model.name == "table"  # which is given codes, whether or not there are categories
        self.found: dict[str, Any] = {}
        self.warnings: list[str] = list(file.table.remarks) if file.table else []
        self.notes: list[str] = []
        if file.table:
            file.table.holds_new_rows = other_rows
        keywords, inputs = self._from_table(file.table) if file.table else self._from_arrays()
        self.keywords, self.each = keywords, _typed(inputs, config)
        if config.data.images != Images() and "images" not in self.found:
            message = "data.images is for image files, but no input names any. Remove it, or check data.inputs."
            raise InputError(message, "data.images")
        for entry in self.each:
            if entry.categories is not None and not entry.is_float and (np.nan_to_num(entry.values, nan=0.5) % 1).any():
                message = (
                    f"The columns {listing(entry.names)} have missing values or fractions, so they cannot be integers."
                )
                raise InputError(f"{message} Remove data.input_types.", "data.input_types")
            check_rows(entry.values, entry.names[0], len(inputs[0].values), _KEY)
        names = [entry.names if entry.categories is not None else entry.names[0] for entry in inputs]
        flat = [name for entry in inputs for name in entry.names]
        by_position = flat if len(flat) > 1 else flat[0]
        self.found["inputs"] = dict(zip(keywords, names, strict=True)) if keywords else by_position
        if file.table and file.table.verbatim and config.data.id is None:
            self.found["id"] = images.FILE_COLUMN
        self.found["input_types"] = {entry.names[0]: entry.type for entry in self.each}

    def _from_arrays(self) -> tuple[list[str] | None, list[Input]]:
        data, file = self._data, self._file
        for key in ("exclude", "categorical", *([] if self._embeds else ["encode_categories"])):
            if getattr(data, key) not in ([], {}, "one_hot"):
                message = f"data.{key} names columns, but {file.label} holds arrays. Remove it, or set data.table.name."
                raise InputError(message, f"data.{key}")
        if isinstance(data.row_axis, dict) and not self._other_rows:
            for name in data.row_axis:
                file.find(name, "data.row_axis")
        if data.keywords and len(data.keywords) != len(data.input_names):
            raise InputError("Only a table's columns can be joined into a matrix. Give each keyword one array.", _KEY)
        keywords, inputs = [], []
        for keyword, name in zip(data.keywords or data.input_names, data.input_names, strict=True):
            check_role(name, [data.id], [] if isinstance(data.targets, dict) else data.target_names)
            array = file.read(name, _KEY, preload=data.preload)
            if array.dtype.kind == "U":
                raise InputError(f'"{name}" holds text. Encode it as numbers, or use data.dataset.', _KEY)
            check_finite(array, name, _KEY)
            lengths = file.lengths(name)
            keywords.append(keyword)
            is_float = array.dtype.kind in "fb" or array.dtype == np.uint8
            inputs.append(Input([name], array, "float" if is_float else "integer", lengths=lengths))
            if lengths is not None and name + LENGTHS not in data.input_names:
                keywords.append(f"{keyword}_lengths")
                inputs.append(Input([name + LENGTHS], lengths, "integer"))
        return keywords if data.keywords else None, inputs

    def _from_table(self, table: Table) -> tuple[list[str] | None, list[Input]]:
        data = self._data
        if data.row_axis:
            raise InputError(f"{self._file.label} is a table, so data.row_axis has no effect.", "data.row_axis")
        given = data.categorical if isinstance(data.categorical, dict) else dict.fromkeys(data.categorical)
        self._categorical = {column.name: labels for n, labels in given.items() if (column := self._find(table, n))}
        if isinstance(data.inputs, dict):
            groups = [table.expanded([names] if isinstance(names, str) else names) for names in data.inputs.values()]
        else:
            names = table.expanded(data.input_names) if data.inputs else default_columns(table, data, self._fold_column)
            pictures = [name for name in names if images.lists_images(table.column(name, _KEY))]
            groups = [*([name] for name in pictures), [name for name in names if name not in set(pictures)]]
        inputs = [self._read_columns(table, names) for names in groups if names]
        self.found["categorical"] = {n: labels for entry in inputs for n, labels in (entry.categories or {}).items()}
        if data.encode_categories == "codes":
            if not self.found["categorical"] and not self._embeds:
                message = (
                    "data.encode_categories is codes, but no column has categories. List them in data.categorical."
                )
                raise InputError(message, "data.encode_categories")
            inputs = [part for entry in inputs for part in _numbers_and_codes(entry, by_keyword=bool(data.keywords))]
        return data.keywords, inputs

    def _find(self, table: Table, name: str) -> Column | None:
        return table.find(name) if self._other_rows else table.column(name, "data.categorical")

    def _read_columns(self, table: Table, names: list[str]) -> Input:
        data, columns = self._data, [table.column(name, _KEY) for name in names]
        roles = [
            [c.name for name in role if name and (c := table.find(name))]
            for role in ([data.id], table.expanded(data.target_names))
        ]
        for column in columns:
            check_role(column.name, roles[0], [] if isinstance(data.targets, dict) else roles[1])
        if len(columns) == 1 and images.lists_images(columns[0]):
            paths = images.image_paths(columns[0], data.images)
            options = self.found["images"] = images.resolve_images(paths, self.found.get("images", data.images))
            self.found["channels"] = data.channels or "first"
            stored = images.lazy_images(paths, options)
            stored = stored.transpose([0, 2, 3, 1]) if data.channels == "last" else stored
            return Input(names, self._file.realise(stored, names[0], "data.path", data.preload), "float")
        matrix, categories = np.empty((table.rows, len(columns))), {}
        for at, (name, column) in enumerate(zip(names, columns, strict=True)):
            # In other rows a column is what it was in training, whatever its few cells look like.
            if column.name in self._categorical or (not self._other_rows and _holds_labels(column)):
                categories[name], matrix[:, at] = self._read_categories(column)
            else:
                matrix[:, at] = column.numbers(_KEY)
                if column.cells.dtype == object and (errors := cells.SPREADSHEET_ERRORS.intersection(column.cells)):
                    self.notes.append(f'{listing(sorted(errors))} in column "{column.name}" counts as missing.')
                is_typed = column.name in table.typed_as_labels and column.kind == "number"
                if not self._other_rows and name not in data.input_types and (is_typed or looks_like_codes(column)):
                    sign = "has a type for text or categories" if is_typed else "looks like codes"
                    self.warnings.append(
                        f'Column "{column.name}" {sign}, but is taken as a quantity. List it in '
                        f"data.categorical or, if it is one, set data.input_types to {{{name}: float}}."
                    )
        return Input(names, matrix, "float", categories)

    def _read_categories(self, column: Column) -> tuple[list[str], list[int]]:
        if column.name not in self._categorical and (reason := unfit_as_categories(column)):
            raise InputError(
                f'Column "{column.name}" of {self._file.label} {reason}. List it in data.exclude or, if these are '
                "categories after all, in data.categorical.",
                _KEY,
            )
        labels = self._categorical.get(column.name) or sorted(set(column.labels().tolist()))
        limit = MAX_CODES if self._data.encode_categories == "codes" else MAX_CATEGORIES
        if len(labels) > limit:
            message = f'Column "{column.name}" has {len(labels):,} categories, and the limit is {limit:,}.'
            raise InputError(f"{message} List the ones to keep in data.categorical, or exclude it.", "data.categorical")
        indices, warnings = category_indices(column, labels, self._file.label)
        if not self._categorical.get(column.name) and column.has_na_among_codes:
            warnings.append(
                f'"NA" in column "{column.name}" counts as missing, but may be a code like the others. If so, list the '
                f"column's labels: data.categorical: {{{column.name}: [NA, {labels[-1]}, …]}}."
            )
        self.warnings += warnings
        if not warnings and (variants := spelling_variants(labels)):
            self.warnings.append(f'Column "{column.name}" has both {variants}, which count as two categories.')
        return labels, indices


def default_columns(table: Table, data: Data, fold_column: str | None = None) -> list[str]:
    """Return all columns but those that have another role."""
    roles: dict[str, Any] = {
        "targets": table.expanded(data.target_names),
        "groups": [data.groups],
        "weights": [data.weights],
        "id": [data.id],
    }
    taken = {table.column(name, f"data.{key}").name for key, names in roles.items() for name in names if name}
    taken |= {
        table.column(name, "data.exclude").name for name in table.expanded(data.exclude)
    } | table.non_input_columns
    taken |= {table.column(fold_column, "split.column").name} if fold_column else set()
    if names := [name for name in table.columns if name not in taken]:
        return names
    raise InputError(f"{table.files[0][0]} has no column left for the inputs. Check its delimiter.", _KEY)


def check_positions(table: Table | None, data: Data, key: str) -> None:
    """Without a header a column is known by its place, so only targets at the very end may be left out."""
    if table is None or table.has_header:
        return
    kept = [*data.input_names, *data.exclude, data.id, data.groups, data.weights]
    needed = max(int(name) if name and name.isdecimal() else 0 for name in kept)
    if len(table.columns) < needed:
        raise InputError(
            f"{table.files[0][0]} has no header and {len(table.columns)} columns, but the training data had at least "
            f"{needed}. Keep every column in its place, and leave the targets' cells empty.",
            key,
        )


def looks_like_codes(column: Column) -> bool:
    """Tell postal codes and their like: by their name, or by digits of one length of which some begin with 0."""
    if _POSTAL.fullmatch(column.name):
        return column.kind == "number"
    if not column.holds_codes:
        return False
    lengths = set(map(len, column.cells[~column.missing]))
    return len(lengths) == 1 and min(lengths) > 2


def _holds_labels(column: Column) -> bool:
    """Text and dates do, and so do a few levels of a text type, such as "1", "2" and "3+"."""
    is_typed = column.name in column.table.typed_as_labels
    return column.kind in ("text", "date") or (
        is_typed and len(column.strays) > 0 and len(set(column.cells)) <= _FEW_CATEGORIES
    )


def unfit_as_categories(column: Column) -> str | None:
    """Say why a column of text should not become categories unasked."""
    if column.name in column.table.uneven_lists:
        return "holds lists of different lengths"
    if column.kind == "date":
        return "holds dates, which a model needs as numbers"
    present = column.cells[~column.missing]
    count = len(set(present))
    if count > MAX_CATEGORIES or (count > _FEW_CATEGORIES and 2 * count > len(present)):
        return f"has {count:,} different texts in {len(present):,} rows, like names or free text"
    return None


def _numbers_and_codes(entry: Input, *, by_keyword: bool) -> list[Input]:
    if not entry.categories:
        return [entry]
    is_code = np.array([name in entry.categories for name in entry.names])
    codes = Input(list(entry.categories), entry.values[:, is_code], "integer", entry.categories, as_codes=True)
    if is_code.all():
        return [codes]
    numbers = [name for name in entry.names if name not in entry.categories]
    if by_keyword:
        message = f"One keyword has both numbers ({listing(numbers)}) and category codes ({listing(codes.names)})."
        raise InputError(f"{message} Give each kind a keyword of its own.", _KEY)
    return [Input(numbers, entry.values[:, ~is_code], "float", {}), codes]


def check_role(name: str, ids: list[Any], targets: list[str]) -> None:
    if name in ids:
        raise InputError(f'"{name}" is both an input and the id. Name another.', _KEY)
    if name in targets:
        fix = "Name another. For an autoencoder, store the targets under a name of their own."
        raise InputError(f'"{name}" is both an input and the targets. {fix}', _KEY)


def _typed(inputs: list[Input], config: Config) -> list[Input]:
    """Decide which inputs the model gets as floats. Other integers may be token ids or lengths."""
    types = [entry.type for entry in inputs]
    if (
        "float" not in types
        and not inputs[0].as_codes
        and (config.model.is_built_in or config.data.normalize != "none")
    ):
        types[0] = "float"
    places = {name: at for at, entry in enumerate(inputs) for name in entry.names}
    for name, kind in config.data.input_types.items():
        if name not in places:
            raise InputError(f'"{name}" is not an input. {suggest(name, places)}', "data.input_types")
        types[places[name]] = kind
    return [replace(entry, type=kind) for entry, kind in zip(inputs, types, strict=True)]
