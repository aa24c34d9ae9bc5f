"""Wording that messages share: counts, lists, suggestions, and text made safe for a terminal."""

import difflib
import re
from collections.abc import Iterable, Sized

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the closest of `choices`, or else lists them."""
    names = list(choices)
    lowered = {name.lower(): name for name in names}
    if close := difflib.get_close_matches(word.lower(), lowered, n=1):
        return f'Did you mean "{lowered[close[0]]}"?'
    return f"Choose from: {listing(names, limit=30)}."


def listing(items: Iterable[object], *, limit: int = 8) -> str:
    """Join items with commas, cutting a long list short."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest


def counted(items: int | Sized, noun: str) -> str:
    """Return "1 row" or "2 rows"."""
    count = len(items) if isinstance(items, Sized) else items
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("s", "tch", "rch")) else "s")


def plain_text(text: str) -> str:
    """Return text without colour codes and control characters, which a terminal would act on."""
    return _ESCAPES.sub("", text)


def fold_name(label: object, nested: int | None, member: int | None) -> str:
    """Return "3", "3.2" for a nested fold, or "3 member 1"."""
    return f"{label}{f'.{nested}' if nested else ''}{f' member {member}' if member else ''}"
