"""`inspect`: what is in a data file, a folder of images or a run folder. It changes nothing."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import ValidationError

from parallel_trainer.config.data import Data
from parallel_trainer.config.error_messages import explain
from parallel_trainer.config.keys import with_settings
from parallel_trainer.config.schema import Config
from parallel_trainer.interface.results import RunResult
from parallel_trainer.support.errors import InputError

if TYPE_CHECKING:
    from parallel_trainer.quickstart.column_stats import Entry


@dataclass(frozen=True)
class Inspection:
    path: Path
    kind: Literal["arrays", "table", "images", "run"]
    rows: int | None = None
    """Of a table, or of a folder of images."""
    entries: "list[Entry]" = field(default_factory=list)
    """For each array or column: `name`, `shape`, `type`, `missing`, `distinct`, `classes`, `low`, `high`, `problem`."""
    remarks: list[str] = field(default_factory=list)
    result: RunResult | None = None
    """Of a run folder: its folds so far."""
    record: dict[str, Any] | None = None
    """Of a run folder: its run.json."""

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        head = {"path": str(self.path), "kind": self.kind}
        if self.result is not None:
            return head | self.result.to_dict() | {"record": self.record}
        return head | {"rows": self.rows, "entries": list(map(asdict, self.entries)), "remarks": self.remarks}

    def _repr_html_(self) -> str:
        from parallel_trainer.interface.tables import as_html
        from parallel_trainer.quickstart.inspection_tables import inspection_blocks

        return as_html(inspection_blocks(self))


def inspect_path(path: Path, overrides: Mapping[str, Any]) -> Inspection:
    from parallel_trainer.data.formats.open import open_arrays
    from parallel_trainer.quickstart.column_stats import survey
    from parallel_trainer.storage.run.folder import RunFolder

    data = data_settings(path, overrides)
    if RunFolder(path).exists() or (path / "trial-1/config.json").is_file():
        from parallel_trainer.storage.results.summary import current_summary

        run = RunFolder.open(path)
        return Inspection(path, "run", result=current_summary(run), record=dict(run.record))
    with open_arrays(location_of(path), "data.path", data) as file:
        if (table := file.table) is None:
            return Inspection(path, "arrays", None, survey(file))
        remarks = table.remarks + ["There is no header, so the columns are numbered from 1."] * (not table.has_header)
        return Inspection(path, "images" if table.verbatim else "table", table.rows, survey(file), remarks)


def data_settings(path: Path, overrides: Mapping[str, Any]) -> Data:
    """Check `--set`, and return the `data` section that it gives."""
    try:
        return Config.model_validate(with_settings({"data": {"path": str(path)}, "model": "mlp"}, overrides)).data
    except ValidationError as error:
        raise InputError("\n".join(f"--set: {message}" for _, message in explain(error))) from None


def location_of(path: Path) -> Path | str:
    return str(path) if str(path).startswith("builtin:") else path
