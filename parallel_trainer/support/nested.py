"""The one walk over nested inputs, outputs, targets and state: mappings, tuples and lists of anything."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

_Value = TypeVar("_Value")


def children(value: Any) -> Mapping[Any, Any] | None:
    """Return what a container holds, by key, field or position; None for a leaf."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return value._asdict() if hasattr(value, "_asdict") else dict(enumerate(value))
    return None


def map_leaves(
    function: Callable[..., Any], value: Any, *others: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """Apply `function` to each leaf, with its partners in `others`, which have the same form.

    None stays None, and any mapping becomes a dict. `is_leaf` picks containers that are to be passed whole.
    """
    if value is None:
        return None
    if (is_leaf and is_leaf(value)) or (held := children(value)) is None:
        return function(value, *others)
    partners = [children(other) or {} for other in others]
    mapped = {
        key: map_leaves(function, item, *[p[key] for p in partners], is_leaf=is_leaf) for key, item in held.items()
    }
    if isinstance(value, Mapping):
        return mapped
    return type(value)(*mapped.values()) if hasattr(value, "_fields") else type(value)(mapped.values())


def leaves(value: Any, path: str = "", *, is_leaf: Callable[[Any], bool] | None = None) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its path, such as "outputs/logits". None is left out, unless `is_leaf` picks it."""
    if is_leaf and is_leaf(value):
        yield path, value
    elif (held := children(value)) is not None:
        for key, item in held.items():
            yield from leaves(item, f"{path}/{key}", is_leaf=is_leaf)
    elif value is not None:
        yield path, value


def as_dicts(function: Callable[[Any], Any], value: Any) -> Any:
    """As `map_leaves`, but every container, dataclasses too, becomes a dict with text keys, as a file stores it.

    Leaves for which `function` gives None are dropped, and so are containers that this leaves empty.
    """
    held = children(value)
    if held is None and dataclasses.is_dataclass(value):
        held = vars(value)
    if held is None:
        return function(value)
    mapped = {str(key): as_dicts(function, item) for key, item in held.items()}
    return {key: item for key, item in mapped.items() if item is not None} or None


def from_dicts(function: Callable[[Any], Any], value: Any) -> Any:
    """Undo `as_dicts` as far as can be: a dict with the keys "0", "1", … becomes a tuple."""
    if not isinstance(value, dict):
        return function(value)
    mapped = {key: from_dicts(function, item) for key, item in value.items()}
    return tuple(mapped[str(at)] for at in range(len(mapped))) if all(map(str.isdecimal, mapped)) else mapped


def prefixed(**groups: Mapping[str, _Value]) -> dict[str, _Value]:
    """Join mappings into one, under keys such as "group/name"."""
    return {f"{group}/{name}": value for group, named in groups.items() for name, value in named.items()}


def group_of(values: Mapping[str, _Value], group: str) -> dict[str, _Value]:
    """Return one of the mappings that `prefixed` joined."""
    prefix = f"{group}/"
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}
