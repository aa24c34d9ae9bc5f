"""Turns a file's bytes into text."""

from charset_normalizer import CharsetMatch, from_bytes

# Given a free choice, the library misreads Western files.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_MOST_MESS = 0.5  # a table has more symbols than the prose that its default is made for


def decode(raw: bytes) -> CharsetMatch | None:
    """Return None if the bytes are neither Unicode nor Windows-1252. `str` of a match is the text."""
    matches = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=_MOST_MESS, preemptive_behaviour=False)
    return min(matches, key=lambda match: match.encoding == "cp1252", default=None)  # as which nearly any bytes pass
