"""warnings.json: the warnings about a run's results, which outlast the command that printed them."""

from collections.abc import Collection

from parallel_trainer.storage.atomic import read_json, write_json
from parallel_trainer.storage.folder import RunFolder

FILE = "warnings.json"


def read_warnings(run: RunFolder) -> list[str]:
    return sorted({text for texts in _read(run).values() for text in texts})


def keep_warnings(
    run: RunFolder, *, preparation: Collection[str] | None = None, training: Collection[str] = ()
) -> None:
    """Each command prepares the experiment anew, so its warnings replace the last one's. Training's are added."""
    with run.locked():
        old = _read(run)
        new = {
            "preparation": old["preparation"] if preparation is None else sorted(preparation),
            "training": sorted({*old["training"], *training}),
        }
        if new != old:
            write_json(run.path / FILE, new)


def _read(run: RunFolder) -> dict[str, list[str]]:
    return read_json(run.path / FILE) if (run.path / FILE).exists() else {"preparation": [], "training": []}
