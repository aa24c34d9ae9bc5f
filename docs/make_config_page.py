"""Writes config.md from the schema's descriptions: python docs/make_config_page.py"""

from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from parallel_trainer.config import built_in, yaml_text
from parallel_trainer.config.effects import Declaration, Effect
from parallel_trainer.config.keys import format_value
from parallel_trainer.config.loading import section_in
from parallel_trainer.config.optimization import Optimizer
from parallel_trainer.config.schema import Config
from parallel_trainer.config.sections import Part
from parallel_trainer.config.trials import MAX_TRIALS, Sweep
from parallel_trainer.interface.requests import MAX_THREADS

PAGE = Path(__file__).with_name("config.md")

HEAD = f"""# Config reference

<!-- Made by make_config_page.py. Edit the descriptions in parallel_trainer/config/. -->

A config is YAML 1.2. Only `data` and `model` are required, and paths are relative to the file. `--set train.epochs=5`
overrides any key. An unknown key, or one that would have no effect, is refused, and all mistakes are listed at once.

A *part* is written as its name alone or as `{{name, args}}`. Its name is a [built-in one](parts.md#built-in-parts),
`file.py:callable` or `package.module:callable`.

A key's value can change the trained models, unless it or its section is marked: *(scoring)* changes only what is
reported, *(location)* counts only through the values or rows that it picks, and *(operation)* changes no result.

Limits: {yaml_text.MAX_BYTES // 1024} KiB of text, {yaml_text.MAX_DEPTH} levels of nesting,
{yaml_text.MAX_VALUES:,} values once aliases are expanded, {MAX_TRIALS:,} trials, and {MAX_THREADS:,} for `--threads`.
"""


def effect_of(name: str, field: FieldInfo, outer: Effect) -> Effect:
    """The keys of a sweep declare nothing: they act through the keys that they vary."""
    return Declaration(outer).inside(name, field).effect if field.json_schema_extra else outer


def mark(name: str, field: FieldInfo, outer: Effect) -> str:
    effect = effect_of(name, field, outer)
    return "" if effect == outer else f" *({effect})*"


def rows(fields: dict[str, FieldInfo], prefix: str, outer: Effect = Effect.BITS) -> Iterator[str]:
    for name, field in fields.items():
        inner, default = section_in(field.annotation), field.default
        shown = "required" if field.is_required() else f"`{format_value(default)}`"
        if default in (None, [], {}) or isinstance(default, BaseModel):
            shown = ""
        choices = [f"`{choice}`" for choice in words_in(field.annotation)]
        text = field.description or ""
        if not all(choice in text for choice in choices):
            text += f" One of {', '.join(choices)}."
        if inner is Optimizer:
            text += " With the keys of [optimizer](#optimizer)."
        yield f"| `{prefix}{name}`{mark(name, field, outer)} | {shown} | {text.strip()} |"
        if inner and inner is not Optimizer and (not issubclass(inner, Part) or len(inner.model_fields) > 2):
            yield from rows(inner.model_fields, f"{prefix}{name}.", effect_of(name, field, outer))


def words_in(annotation: object) -> Iterator[str]:
    for argument in getattr(annotation, "__args__", ()):
        yield from [argument] if isinstance(argument, str) else words_in(argument)


def page() -> str:
    fields = Config.model_fields | Sweep.model_fields
    sections = {
        name: inner for name, field in fields.items() if (inner := section_in(field.annotation)) not in (None, Part)
    }
    header = "| Key | Default | Meaning |\n| --- | --- | --- |"
    blocks = [HEAD, "## Top level\n", header, *rows({n: f for n, f in fields.items() if n not in sections}, "")]
    for name, inner in sections.items():
        field = fields[name]
        blocks.append(f"\n## {name}\n")
        if about := f"{mark(name, field, Effect.BITS)} {field.description or ''}".strip():
            blocks.append(f"{about}\n")
        blocks += [header, *rows(inner.model_fields, "", effect_of(name, field, Effect.BITS))]
        if name == "optimizer":
            blocks.append("\n| Optimizer | Its settings, and their defaults |\n| --- | --- |")
            blocks += [
                f"| `{kind}` | {', '.join(f'`{key}` {format_value(value)}' for key, value in settings.items())} |"
                for kind, settings in built_in.OPTIMIZERS.items()
            ]
    return "\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
