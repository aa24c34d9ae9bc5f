"""The checks by name. Each takes the two versions, and returns what differs."""

import functools
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import pandas as pd

from parallel_trainer.commands import program
from parallel_trainer.config.built_in import OPTIMIZERS
from tests.support.cases import IMAGES, RELEASED, SEQUENCES
from tests.support.dask_cluster import local_cluster
from tests.support.lab import ROOT, Lab, blobs, part
from tools.release_check.comparing import contents, differences
from tools.release_check.versions import HERE, Pair, Version

Settings = dict[str, Any]

# For each result that docs/upgrading.md lists as corrected: the settings with which the release gives today's.
CORRECTED: dict[str, Settings] = {"built-in resnet": {"train.channels_last": False}}
# Where no setting makes it: the fields that it got wrong. It counted this Dataset's classes in the first item alone.
CORRECTED_FIELDS = {"ragged outputs": ("json/classes", "json/outputs", "h5/classes")}

_CNN = {"model": part("models:cnn")}
_GRID = {"grid": {"optimizer.lr": [0.01, 0.03], "seed": [1, 2]}}
_OPTIMIZERS: dict[str, Settings] = {name: {"optimizer": name} for name in OPTIMIZERS} | {
    "torch's RMSprop and StepLR": {
        "optimizer": {"name": "torch.optim:RMSprop", "lr": 0.01},
        "schedule": {"name": "torch.optim.lr_scheduler:StepLR", "args": {"step_size": 1}},
    },
    "torch's OneCycleLR": {
        "schedule": {
            "name": "torch.optim.lr_scheduler:OneCycleLR",
            "args": {"max_lr": 0.1, "total_steps": "total_steps"},
        }
    },
    "torch's ReduceLROnPlateau": {
        "schedule": {"name": "torch.optim.lr_scheduler:ReduceLROnPlateau", "args": {"patience": 0, "threshold": 0.5}},
        "train.epochs": 4,
    },
}
_RECIPES = {"chunks": 8, "pose": 2, "regimes": 30, "toolbox": 8, "video": 6}  # and their epochs

_STOPPING_NET = """
import itertools, os, signal
from torch import nn

calls = itertools.count(1)

class Net(nn.Sequential):
    def __init__(self, info):
        super().__init__(nn.Linear(info.input_shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))

    def forward(self, x):
        if self.training and str(next(calls)) == os.environ.get("STOP_IN_SHARD"):
            os.kill(os.getpid(), signal.SIGINT)
        return super().forward(x)
"""

# Every command, as it is run on a folder that the release wrote. What each writes is compared too.
_ON_A_FOLDER: list[list[Any]] = [
    ["inspect", "run"],
    ["inspect", "table.csv"],
    ["init", "table.csv", "--target", "label", "--output", "first.yaml"],
    ["test", "run", "--trial", 1],
    ["test", "run", "--trial", 1, "--epoch", 1, "--data", "table.csv"],
    ["predict", "run", "table.csv", "--trial", 1, "--output", "written/predictions.csv"],
    ["export", "run", "--trial", 1, "--output", "written/export"],
    ["compare", "run", "whole", "--trial", 1, "--trial", 2],
    ["report", "run"],
    ["diff", "run", "whole"],
    ["replay", "run", "--threads", 1],
    ["train", "config.yaml", "--trial", 1, "--out", "run", "--expect", "FINGERPRINT"],
    ["verify", "config.yaml", "--trial", 1, "--threads", 1],
    ["train", "config.yaml", "--trial", 1, "--fold", 2, "--out", "run", "--threads", 2],
    ["sweep", "config.yaml", "--out", "run", "--threads", 1],
    ["sweep", "config.yaml", "--out", "run", "--threads", 2, "--epochs", 3],
]

_NEW_ON_A_FOLDER: list[list[Any]] = [["runs", "."], ["assess", "whole"], ["clean", "whole"]]  # which the release lacks


def public_names(pair: Pair) -> list[str]:
    old, new = pair.both(lambda version: version.python(version.new_folder(), HERE / "public_names.py", version.tree))
    return list(differences(old, new))


def training(pair: Pair, data: Any, settings: Settings, *words: Any, released: Settings | None = None) -> list[str]:
    def train(version: Version) -> Any:
        lab = _lab(version, data, settings | (released or {}) if version is pair.release else settings)
        if "warm_start.path" in settings:
            lab.config()
            version.command(lab.path, "train", "config.yaml", "--out", "earlier", "--threads", 1)
            lab.config(settings)
        with ExitStack() as stack:
            arguments = [words[0], "config.yaml", "--out", "run", *words[1:]]
            if words[-1] == "--scheduler":
                arguments.append(stack.enter_context(local_cluster(version.tree, lab.path)))
            found = _result(lab.path, version.command(lab.path, *arguments))
        if released:
            del found["folder"]["config.yaml"]
        return found

    return list(differences(*pair.both(train)))


def on_two_ranks(pair: Pair) -> list[str]:
    def train(version: Version) -> Any:
        lab, launcher = _lab(version, IMAGES, _CNN), [ROOT / "tools/loopback_torchrun.py", "--nproc-per-node", 2]
        words = [version.tree / "cli.py", "train", "config.yaml", "--out", "run", "--json"]
        return _result(lab.path, version.python(lab.path, *launcher, *words))

    return list(differences(*pair.both(train)))


def shipped_config(pair: Pair, config: str | None, epochs: int) -> list[str]:
    """Both versions train the release's own file."""

    def train(version: Version) -> Any:
        folder, file = version.new_folder(), [pair.release.tree / "configs" / config] if config else []
        return _result(
            folder, version.command(folder, "train", *file, "--epochs", epochs, "--threads", 1, "--out", "run")
        )

    return list(differences(*pair.both(train)))


def released_folder(pair: Pair, *, stopped: bool) -> list[str]:
    if untried := set(program.commands) - {words[0] for words in _ON_A_FOLDER + _NEW_ON_A_FOLDER}:
        return [f"the command {name} is not tried on a released folder" for name in sorted(untried)]
    written = _write_folder(pair.release, stopped=stopped)

    def use(version: Version) -> Any:
        folder = shutil.copytree(written, version.new_folder(), dirs_exist_ok=True)
        known = {"FINGERPRINT": contents(folder / "whole/trial-1/fold-1/result.json")["fingerprint"]}
        answers = {
            " ".join(map(str, words)): version.command(folder, *(known.get(word, word) for word in words))
            for words in _ON_A_FOLDER
        }
        for words in _NEW_ON_A_FOLDER if version is pair.today else ():
            version.command(folder, *words)
        for fold in answers["inspect run"]["folds"]:  # the release gave every unfinished fold 0 epochs
            fold["epochs"] *= fold["status"] == "finished"
        return answers | {name: contents(folder / name) for name in ("run", "written")}

    return list(differences(*pair.both(use)))


def reuse_of_a_released_folder(pair: Pair) -> list[str]:
    folder = shutil.copytree(_write_folder(pair.release, stopped=True), pair.today.new_folder(), dirs_exist_ok=True)
    expected = contents(folder / "whole/summary.json")["fingerprint"]
    result = pair.today.command(folder, "sweep", "config.yaml", "--out", "new", "--reuse", "run", "--threads", 1)
    origins = [fold["reused_from"] for fold in result["folds"]]
    return list(differences([expected, ["run", "run", *[None] * 4]], [result["fingerprint"], origins]))


def frozen_base(pair: Pair) -> list[str]:
    """Today's checkpoints leave the frozen weights out, so only what the folds report is compared."""
    settings = {"model": part("methods:Adapted"), "optimizer": {"name": "adadelta", "clip_norm": 0.1}, "train.ema": 0.5}
    lab, words = _lab(pair.release, None, settings), ["train", "config.yaml", "--threads", 1, "--out"]
    pair.release.command(lab.path, *words, "continued", "--epochs", 1)
    runs = (pair.release, "released"), (pair.today, "fresh"), (pair.today, "continued")
    expected, *found = (version.command(lab.path, *words, out)["fingerprint"] for version, out in runs)
    return list(differences([expected] * 2, found))


def _write_folder(release: Version, *, stopped: bool) -> Path:
    """Leave the folder `whole`, and `run`, whose fold 2 is `stopped` in the second batch of its second epoch."""
    data = {"path": "table.csv", "targets": "label", "id": "name", "normalize": "standard"}
    more = {"split.test": 0.25, "checkpoint.snapshot_every": 1, "grid": {"optimizer.lr": [0.01, 0.03]}}
    lab, rows = _lab(release, None, {"data": data, "model": "net.py:Net", **more}), blobs()
    lab.write("net.py", _STOPPING_NET)
    table = pd.DataFrame(rows["x"]).add_prefix("x").assign(site=["north", "south"] * 48, label=list("abc") * 32)
    table.assign(name=[f"row {number}" for number in range(96)]).to_csv(lab.path / "table.csv", index=False)
    sweep = ["sweep", "config.yaml", "--threads", 1, "--out"]
    release.command(lab.path, *sweep, "whole")
    release.command(lab.path, *sweep, "run", status=130 * stopped, environment={"STOP_IN_SHARD": str(42 * stopped)})
    assert not stopped or len((lab.path / "run/trial-1/fold-2/history.jsonl").read_text().splitlines()) == 1
    return lab.path


def _lab(version: Version, data: Any, settings: Settings) -> Lab:
    lab, data = Lab(version.new_folder()), data or blobs()
    lab.data(**data)
    with h5py.File(lab.path / "data.h5", "w") as file:
        file.update(data)
    lab.config(settings)
    return lab


def _result(folder: Path, answer: Any) -> dict[str, Any]:
    return {"json": answer, "folder": contents(folder / "run")}


def _training(
    data: Any, settings: Settings, *words: Any, released: Settings | None = None, fields: tuple[str, ...] = ()
) -> Callable[[Pair], list[str]]:
    def check(pair: Pair) -> list[str]:
        found = training(pair, data, settings, *words or ("train", "--threads", 1), released=released)
        return [line for line in found if not line.partition(": ")[0].endswith(fields)]

    return check


CHECKS: dict[str, Callable[[Pair], list[str]]] = {
    "public names": public_names,
    "folder: finished": functools.partial(released_folder, stopped=False),
    "folder: stopped mid-epoch": functools.partial(released_folder, stopped=True),
    "folder: reused": reuse_of_a_released_folder,
    "folder: a frozen base": frozen_base,
    "engine: one process": _training(IMAGES, _CNN),
    "engine: workers": _training(IMAGES, _CNN, "train", "--threads", 3),
    "engine: pool, nested folds": _training(IMAGES, _CNN | {"split.nested": 2}, "sweep", "--threads", 2),
    "engine: a stack of records": _training(IMAGES, _GRID | _CNN, "sweep", "--threads", 1),
    "engine: stacked sweep": _training(None, _GRID, "sweep", "--threads", 2),
    "engine: stacked sweep with regimes": _training(
        None,
        _GRID | {"optimizer": "sgd", "early_stopping": {"patience": 1, "min_delta": 0.1, "regimes": [{"lr": 0.2}]}},
        *("sweep", "--threads", 1, "--epochs", 9),
    ),
    "engine: two ranks": on_two_ranks,
    "engine: Dask": _training(IMAGES, _CNN, "sweep", "--folds", "1,2", "--scheduler"),
    "engine: portable mode": _training(IMAGES, _CNN | {"train.portable": True}),
    **{f"model: {name}": _training(SEQUENCES, {"model": name}) for name in ("lstm", "gru")},
    "model: resnet": _training(IMAGES, {"model": "resnet", "train.epochs": 1}),
    **{f"optimizer: {name}": _training(None, settings) for name, settings in _OPTIMIZERS.items()},
    "recipe: built-in": functools.partial(shipped_config, config=None, epochs=2),
    **{
        f"recipe: {name}": functools.partial(shipped_config, config=f"{name}.yaml", epochs=epochs)
        for name, epochs in _RECIPES.items()
    },
    **{
        f"case: {name}": _training(*case, released=CORRECTED.get(name), fields=CORRECTED_FIELDS.get(name, ()))
        for name, case in RELEASED.items()
    },
}
