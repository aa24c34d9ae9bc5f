"""YAML 1.2 in and out. Reading keeps each key's line, builds only plain data, and is bounded."""

import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from parallel_trainer.support.decoding import decode
from parallel_trainer.support.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000

_TAG = "tag:yaml.org,2002:"
_KEY_AND_NO_BREAK_SPACE = re.compile(r"^([^\S\n]*[\w.]+:)\xa0", re.MULTILINE)  # as pasted from a web page
_TOO_DEEP = f"the config is nested more than {MAX_DEPTH} levels deep. Flatten it."


@dataclass
class Document:
    """Parsed YAML, with the line of each dotted key and the mistakes that did not stop the parser."""

    value: Any = None
    lines: dict[str, int] = field(default_factory=dict)
    mistakes: list[tuple[int, str]] = field(default_factory=list)


def read_text(path: Path) -> str:
    """Return a config file's text, however an editor encoded it."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}. Check the path.") from None
    decoded = decode(raw)
    if b"\0" in raw and (decoded is None or "\0" in str(decoded)):
        raise InputError(f"{path} is not a text file. Give a YAML config, and name data in its data.path.")
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 1024} KiB. Move data out of the config.")
    if decoded is None:
        raise InputError(f"{path} is neither Unicode nor Windows-1252. Save it as UTF-8.")
    return str(decoded).replace("\r\n", "\n").replace("\r", "\n")


def parse(text: str, source: str) -> Document:
    """Parse YAML; `source` names it in messages."""
    document = Document()
    lines = _KEY_AND_NO_BREAK_SPACE.sub(r"\1 ", text).split("\n")
    for number, line in enumerate(lines, 1):
        indent = line[: len(line) - len(line.lstrip())]
        if not indent.strip(" "):
            continue
        # Repair the line and read on, so that the other mistakes are reported with this one.
        lines[number - 1] = indent.replace("\t", "  ").replace("\xa0", " ") + line.lstrip()
        if line.strip() and not line.lstrip().startswith("#") and "\t" in indent:
            document.mistakes.append((number, "the line is indented with a tab. Indent with spaces."))
    text = "\n".join(line.rstrip() for line in lines)
    try:
        _check_depth(text, source)
        yaml = YAML(typ="safe", pure=True)
        root = yaml.compose(text)
        if root is not None:
            document.value = _Builder(yaml, document, source).build(root, ())
    except YAMLError as error:
        earlier = "".join(f"{source}:{line}: {message}\n" for line, message in document.mistakes)
        raise InputError(earlier + _describe(error, source)) from None
    return document


def dump(value: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    stream = io.StringIO()
    yaml.dump(value, stream)
    return stream.getvalue()


def _check_depth(text: str, source: str) -> None:
    """Refuse deep nesting from the stream of events, before anything recurses into it."""
    depth = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{source}:{event.start_mark.line + 1}: {_TOO_DEEP}")


def _describe(error: YAMLError, source: str) -> str:
    if not isinstance(error, MarkedYAMLError) or error.problem_mark is None:
        return f"{source}: this is not valid YAML: {str(error).splitlines()[0]}."
    problem = ", ".join(filter(None, [error.context, error.problem]))
    return (
        f"{source}:{error.problem_mark.line + 1}: this is not valid YAML ({problem}). "
        "Check the indentation, colons, quotes and brackets here and on the line before."
    )


class _Builder:
    """Turns nodes into dicts, lists and scalars, counting values as aliases expand."""

    def __init__(self, yaml: YAML, document: Document, source: str) -> None:
        self._yaml = yaml
        self._document = document
        self._source = source
        self._values = 0

    def build(self, node: Node, path: tuple[object, ...], depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._error(node, f"aliases expand to more than {MAX_VALUES:,} values. Use fewer aliases.")
        if depth > MAX_DEPTH:
            raise self._error(node, _TOO_DEEP)
        kind = str(node.tag).removeprefix(_TAG)
        if isinstance(node, MappingNode) and kind == "map":
            return self._mapping(node, path, depth + 1)
        if isinstance(node, SequenceNode) and kind == "seq":
            for index, item in enumerate(node.value):
                self._note((*path, index), item)
            return [self.build(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        if kind in ("str", "timestamp", "value") and isinstance(node.value, str):
            return node.value
        if kind in ("null", "bool", "int", "float"):
            try:
                return self._yaml.constructor.construct_object(node)
            except (ValueError, KeyError):
                raise self._error(node, f'"{node.value[:40]}" cannot be read as a {kind}.') from None
        raise self._error(node, f"the tag {kind} is not supported. Write plain values.")

    def _mapping(self, node: MappingNode, path: tuple[object, ...], depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        first_lines: dict[Any, int] = {}
        for key_node, value_node in node.value:
            if str(key_node.tag) == _TAG + "merge":
                bases = self.build(value_node, path, depth)
                if not isinstance(bases, list):
                    bases = [bases]
                for base in bases:
                    if not isinstance(base, dict):
                        raise self._error(value_node, "<< merges mappings only.")
                    merged = base | merged
                continue
            key = self.build(key_node, path, depth)
            if isinstance(key, dict | list):
                raise self._error(key_node, "a key must be a plain word.")
            line = key_node.start_mark.line + 1
            if key in own:
                message = f'"{key}" is already set on line {first_lines[key]}. Keep one of the two.'
                self._document.mistakes.append((line, message))
                continue
            first_lines[key] = line
            self._note((*path, key), key_node)
            own[key] = self.build(value_node, (*path, key), depth)
        return merged | own

    def _note(self, path: tuple[object, ...], node: Node) -> None:
        self._document.lines[".".join(map(str, path))] = node.start_mark.line + 1

    def _error(self, node: Node, message: str) -> InputError:
        return InputError(f"{self._source}:{node.start_mark.line + 1}: {message}")
