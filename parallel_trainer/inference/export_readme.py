"""An export's README.md and requirements.txt, for someone who has nothing else."""

import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from parallel_trainer.inference.saved_models import SavedModels, SavedRun
from parallel_trainer.interface.events import format_metric, format_metrics
from parallel_trainer.interface.requests import ExportFormat
from parallel_trainer.storage.results.bootstrap import scorer_of, values_of
from parallel_trainer.storage.results.description import description
from parallel_trainer.storage.results.held_out import library_scoring
from parallel_trainer.storage.results.pooling import mean_of, mean_over_folds
from parallel_trainer.storage.results.search_score import with_search_score
from parallel_trainer.storage.results.summary import summarise_folder
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.text import counted, listing, plain_text

_TO_PREDICT = ["numpy", "safetensors", "torch"]
_TO_READ_FILES = ["charset-normalizer", "filelock", "h5py", "pillow", "pydantic", "ruamel.yaml", "xxhash"]
_TO_PREPROCESS = ["pandas", "scikit-learn", "scipy", "skops"]
_FOR_FORMATS = {"torch": [], "onnx": ["onnxruntime"], "huggingface": ["peft", "transformers"]}
_FOR_FILES = {
    r"\.xls[xm]$": ["openpyxl"],
    r"\.(parquet|pq|feather|arrow)$": ["pandas", "pyarrow"],
    r"\.(mat|npz)$": ["scipy"],
    r"\.(dta|jsonl|ndjson)$": ["pandas"],
    r"\.(h5|hdf5?)$": ["hdf5plugin"],
}
_MOST_COLUMNS = 200


def requirements(saved: SavedRun, format_: ExportFormat) -> str:
    """Pin what is installed here, without a build's own suffix, such as +cpu."""
    configs = [own.config for own in saved.trials]
    names = [*_TO_PREDICT, *_TO_READ_FILES, *_FOR_FORMATS[format_]]
    names += _TO_PREPROCESS if any(config.data.preprocess for config in configs) else []
    paths = [path.lower() for path in configs[0].data.paths]
    names += [
        name for ending, own in _FOR_FILES.items() if any(re.search(ending, path) for path in paths) for name in own
    ]
    owners = metadata.packages_distributions() if (imports := saved.run.record["imports"]) else {}
    names += [owner for name in imports for owner in owners.get(name, ())]
    lines = set()
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            found = metadata.distribution(name)
            lines.add(f"{found.name.lower().replace('_', '-')}=={found.version.partition('+')[0]}\n")
    return "".join(sorted(line for line in lines if not line.startswith("parallel-trainer==")))


def readme(saved: SavedRun, adjustments: list[str]) -> str:
    first = saved.trials[0]
    command = [] if first.config.data.dataset else [f"python load.py {_example(first)} --output predictions.csv"]
    has_classes = first.preprocessing.targets.task != "regression"
    blocks = [
        f"# {_text(saved.run.record['name'])}",
        _text(" ".join([description(saved.run, [own.number for own in saved.trials]), *_making(saved), *adjustments])),
        "## Run it",
        "\n".join(
            ["```sh", f"pip install -r requirements.txt  # with Python {platform.python_version()}", *command, "```"]
        ),
        f"Each line of the output has the number of its `row`, from 0, any id, and the `prediction`"
        f"{', and then each `probability`' if has_classes else ''}. From Python, call `predict` of `load.py`, whose "
        "first lines show how.",
        *_inputs(first),
        "## How well it predicts",
        *_scores(saved),
    ]
    return "\n\n".join(blocks) + "\n"


def _making(saved: SavedRun) -> Iterator[str]:
    first, models = saved.trials[0], sum(len(own.models) for own in saved.trials)
    rows = "all rows" if first.models[0].fold.label == "all" else "a fold's training rows"
    mean = "weighted mean" if len({own.weight for own in saved.trials}) > 1 else "mean"
    yield f"It is the {mean} of {models} models, each from {rows}." if models > 1 else f"It was trained on {rows}."
    if augment := first.config.evaluation.augment:
        yield f"It averages over each row and {augment.times} randomly transformed copies."


def _example(saved: SavedModels) -> str:
    suffix = Path(saved.config.data.paths[0]).suffix
    return "new" + (suffix if re.fullmatch(r"\.\w+", suffix) else ".csv" if saved.preprocessing.from_table else "")


def _inputs(saved: SavedModels) -> Iterator[str]:
    known, lines = saved.preprocessing, []
    for entry, shape in zip(known.inputs, known.input_shapes, strict=False):
        if "columns" not in entry:
            lines.append(f"{entry['name']}: an array whose rows have the shape {shape}")
        for column, ends in zip(entry.get("columns", ()), entry.get("range") or [None] * _MOST_COLUMNS, strict=False):
            if labels := column.get("categories") or column.get("labels"):
                lines.append(f"{column['name']}: one of {listing(filter(None, labels), limit=30)}")
            else:
                seen = f", from {ends[0]:g} to {ends[1]:g} in training" if ends else ""
                lines.append(f"{column['name']}: {'text' if column.get('text') else 'a number' + seen}")
    if lines:
        yield "## Inputs"
        yield "\n".join(f"- {_text(line)}" for line in lines[:_MOST_COLUMNS])
    if len(lines) > _MOST_COLUMNS:
        yield f"preprocessing.json lists the other {len(lines) - _MOST_COLUMNS:,}."
    if known.from_table:
        yield "Other columns are passed over" + ("." if saved.config.data.preprocess else ", and a cell may be empty.")


def _scores(saved: SavedRun) -> Iterator[str]:
    run, folds, config = saved.run, saved.chosen.folds, saved.trials[0].config
    if not folds:
        yield "That is not known: no fold of the run was scored on held-out rows."
        return
    scores = {name: mean_over_folds(run, folds, name) for name in folds[0].metrics or {}}
    scores = {} if saved.is_ensemble else scores  # those are its members'
    scorings = [own for metric in config.metrics or [] if (own := library_scoring(config, folds[0], metric.title))]
    with suppress(InputError):  # outputs that were not kept
        passes = saved.chosen.held_out() if scorings else []
        for scoring in scorings:
            scores |= values_of(passes, [scorer_of(own, scoring) for own in passes])
    scores = {name: value for name, value in scores.items() if name != "loss"} or scores
    count = counted({fold.fold for fold in folds}, "fold")
    yield f"On the held-out rows of {count}, before any calibration or threshold:"
    yield "\n".join(f"- {_text(name)}: {format_metric(value)}" for name, value in scores.items())
    tested = {
        name: mean_of([(fold.test_metrics or {}).get(name) for fold in folds]) for name in folds[0].test_metrics or {}
    }
    if tested and not saved.is_ensemble:
        yield _text(f"On the test set, the folds' models average: {format_metrics(tested)}.")
    summary = with_search_score(run, summarise_folder(run))
    if summary.score and not saved.is_ensemble and saved.trials[0].number in summary.ranking[0].trials:
        score = summary.score
        corrected = (
            f" Corrected for that, {score.metric} is {format_metric(score.value)}."
            if score.method != "optimistic"
            else ""
        )
        yield _text(f"The same rows picked it among {score.trials} trials, which flatters these scores.{corrected}")
    if any(fold.optimistic for fold in folds):
        yield "The same rows chose each fold's epoch, which flatters these scores."
    yield from (_text(f"Warning: {warning}") for warning in summary.warnings)


def _text(text: str) -> str:
    return re.sub(r"([\\`*<&]|(?<=\])[(\[])", r"\\\1", " ".join(plain_text(text).split()))
