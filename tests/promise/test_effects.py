"""Each config field declares what it affects. Those that claim not to affect the bits are held to that."""

import random
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pydantic import BaseModel, Field

from parallel_trainer.config.effects import Declaration, Effect, settings_of
from parallel_trainer.config.keys import with_settings
from parallel_trainer.config.loading import section_in
from parallel_trainer.config.schema import Config, Metric, Train
from parallel_trainer.config.sections import Part
from parallel_trainer.experiment.identity import Identity
from parallel_trainer.storage.run.folder import RunFolder
from parallel_trainer.support.environment import EAGER
from tests.support.lab import blobs, part
from tests.support.slow import one_in
from tests.support.videos import made, write_h5, write_lmdb

MODEL = {"name": part("traceable:sequential")}
DATA = blobs(48) | {"fold": np.arange(48) // 3 % 2 + 1}
REQUIRED = dict.fromkeys(["path", "epoch", "lr", "layers"], "x") | {"name": "module:x", "loss": Part(name="module:x")}


def declared(section=Config, prefix="", outer=None):
    """Yield each field that is no section, with its effect."""
    for name, field in section.model_fields.items():
        own, inner = (outer or Declaration()).inside(prefix + name, field), section_in(field.annotation)
        yield from declared(inner, f"{prefix}{name}.", own) if inner else [(prefix + name, own.effect)]


EFFECTS = dict(declared())  # which raises for a field that declares none


def test_a_field_that_declares_no_effect_is_an_error():
    class Longer(Train):
        momentum: float = Field(0.0)

    with pytest.raises(TypeError, match="momentum does not say what it affects"):
        list(declared(Longer))


def with_value(section, own, path, value):
    """Set a key without any check, and make the sections on the way to it."""
    if not isinstance(own, BaseModel):
        own = section.model_construct(**{key: value for key, value in REQUIRED.items() if key in section.model_fields})
    name, *rest = path
    if rest:
        field, inner = section.model_fields[name], getattr(own, name, None)
        is_list = "list[" in str(field.annotation)
        value = with_value(section_in(field.annotation), inner[0] if is_list and inner else inner, rest, value)
        value = [value] if is_list else value
    return own.model_copy(update={name: value})


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_the_keys_hold_just_the_settings_that_declare_so(lab):
    identity = Identity.of_folder(RunFolder.open(lab.train().run))

    def keys_of(config):
        changed = Identity(**vars(identity) | {"config": lambda number: config})
        return changed.trial_key(1), changed.hash

    def keys_with(key, number):
        *_, name = path = key.split(".")
        value = {"args": {"a": number}, "input_types": {"x": "float"}, "warmup": number}.get(name, f"m:value_{number}")
        return keys_of(with_value(Config, identity.config(1), path, value))

    for key, effect in EFFECTS.items():
        in_fold, in_run = (a != b for a, b in zip(keys_with(key, 1), keys_with(key, 2), strict=True))
        if key != "train.epochs":  # a longer fold goes on from a shorter one
            assert (in_fold, in_run) == (effect == Effect.BITS, effect in (Effect.BITS, Effect.SCORING)), key

    steered = with_value(Config, identity.config(1), ("evaluation", "monitor"), "accuracy")
    named = with_value(Config, steered, ("metrics", "label"), "accuracy")
    for name in Metric.model_fields.keys() - {"label"}:
        other = with_value(Config, named, ("metrics", name), {"a": 1} if name == "args" else "other")
        assert keys_of(other)[0] != keys_of(named)[0], name


def arrays(lab):
    x, y, fold = DATA.values()
    lab.data(**DATA, group=range(48), weight=np.ones(48))
    np.savez(lab.path / "renamed.npz", a=x.T, b=y.astype(object), fold=fold, g=np.arange(48) + 9, w=np.ones(48), i=-y)
    sides = {"train_idx": [fold == 2, fold == 1], "test_idx": [fold == 1, fold == 2]}
    np.savez(lab.path / "folds.npz", **{name: list(map(np.flatnonzero, own)) for name, own in sides.items()})
    lab.write("own.py", "import torch\ndef noise(z, y, by): return torch.rand(len(z)) * by\ndef heard(event, n): ...\n")
    np.savez(lab.path / "test.npz", x=x + 1, y=y)
    lab.config({"model": MODEL, **BY_COLUMN, "train.epochs": 1, "grid.seed": [5]})
    shutil.copytree(lab.sweep(out="start").run, lab.path / "copy")


def table(lab):
    frame = pd.DataFrame(DATA["x"][:, :4].round(2).astype(str)).add_prefix("x")
    frame = frame.assign(kind=np.where(DATA["x"][:, 5] > 0, "a", "é"), y=DATA["y"], fold=DATA["fold"])
    frame.loc[3, "x0"] = ""
    frame.to_csv(lab.path / "plain.csv", index=False)
    frame.assign(note=range(48)).to_excel(lab.path / "book.xlsx", sheet_name="rows", index=False)
    odd = frame.replace("", "lost").to_csv(sep=";", header=False, index=False).replace(".", ",")
    (lab.path / "odd.csv").write_bytes(f"A title\n{odd}".encode("latin-1"))


def images(lab):
    for name in ("here", "there"):
        (lab.path / name).mkdir()
        for row, pixels in enumerate(np.random.default_rng(0).integers(256, size=(48, 2, 3), dtype=np.uint8)):
            Image.fromarray(pixels).save(lab.path / name / f"{row}.png")
    frame = pd.DataFrame({"file": [f"{row}.png" for row in range(48)], "y": DATA["y"], "fold": DATA["fold"]})
    frame.to_csv(lab.path / "here" / "images.csv", index=False)


def videos(lab):
    frames, labels = made((3, 2, 2))
    for side, names in (("train", list(frames)[:3]), ("held", list(frames)[3:])):
        own = [{name: arrays[name] for name in names} for arrays in (frames, labels)]
        write_lmdb(lab.path / f"{side}.lmdb", *own)
        write_lmdb(lab.path / f"{side}-index.lmdb", *own, images=False)
        write_h5(lab.path / f"{side}.h5", own[0])
        write_h5(lab.path / f"{side}-labels.h5", own[1])
    lab.write("sources.yaml", "named: {path: train.lmdb}\n")


BY_COLUMN = {"split": {"column": "fold"}}
ODD = {"delimiter": ";", "decimal": ",", "encoding": "latin-1", "header": False, "skip": 1, "missing": ["lost"]}
RENAMED = {"path": "renamed.npz", "inputs": "a", "targets": "b", "groups": "g", "weights": "w", "id": "i"}

# For each kind of data: how it is written, a config, and changes to it that leave the values and fold 1's rows alone.
KINDS = {
    "arrays": (
        arrays,
        {"model": MODEL, **BY_COLUMN, "data.groups": "group", "data.weights": "weight", "warm_start.path": "start"},
        [
            {"data": RENAMED | {"row_axis": {"a": 1}, "input_types": {"a": "float"}, "allow_pickle": True}},
            {"data.preload": True, "data.cache": False},
            {
                "split": {
                    "path": "folds.npz",
                    "ordered": False,
                    "seed": 7,
                    "time": False,
                    "group_duplicates": True,
                    "allow_overlap": True,
                }
            },
            {"train.strict": False},
            {"warm_start.path": "copy", "warm_start.trial": 1},
            {
                "metrics": [
                    {
                        "name": "own.py:noise",
                        "args": {"by": 2},
                        "label": "n",
                        "better": "lower",
                        "per_row": True,
                        "weighted": False,
                    }
                ]
            },
            {"evaluation.rank_by": "loss"},
            {"checkpoint": {"every_seconds": 0, "snapshot_every": 1, "keep_last": 1, "frozen_once": True}},
            {"workers.timeout_seconds": 100, "logging.tensorboard": True},
            {"callbacks": [{"name": "own.py:heard", "args": {"n": 1}}]},
        ],
    ),
    "arrays, kept out of stacks": (
        arrays,
        {"model": MODEL, **BY_COLUMN},
        [{"logging.every_steps": 1}, {"split.test": "test.npz", "split.nested": 2}],
    ),
    "a table": (
        table,
        {"model": {"name": "mlp", "args": {"hidden": [4], "dropout": 0.2}}, **BY_COLUMN, "data.path": "plain.csv"},
        [
            {"data": {"path": "book.xlsx", "table": {"name": "rows"}, "exclude": ["note"], "categorical": ["kind"]}},
            {"data": {"path": "odd.csv", "table": ODD, "targets": "6"}, "split.column": "7"},
        ],
    ),
    "images": (
        images,
        {**BY_COLUMN, "data.path": "here/images.csv", "data.inputs": "file"},
        [{"data.images": {"size": [2, 3], "mode": "gray", "fit": "pad", "folder": "../there"}}],
    ),
    "videos": (
        videos,
        {"split": {}, "data.path": "train.lmdb", "sequences": {"validation": {"path": "held.lmdb"}, "per_step": True}},
        [
            {"sequences.index": "train-index.lmdb", "sequences.validation.index": "held-index.lmdb"},
            {"data.path": "named", "sequences.catalogue": "sources.yaml"},
            {
                "data.path": "train.h5",
                "sequences.labels": "train-labels.h5",
                "sequences.validation": {"path": "held.h5", "labels": "held-labels.h5"},
            },
        ],
    ),
}
NOT_STACKED = ("arrays, kept out of stacks", "videos")
DRAWN = [
    {"kind": "kfold", "folds": 2, "repeats": 2},
    {"kind": "time_series", "folds": 2, "gap": 3},
    {"holdout": 0.4},
    {"folds": 2, "stratify": ["y"]},
]


def test_every_field_that_claims_not_to_affect_the_bits_is_varied_below():
    changes = [(base, change) for _, base, own in KINDS.values() for change in own]
    changes += [({}, {"split": split}) for split in DRAWN]
    varied = set()
    for base, change in changes:
        before = with_settings({"data": {"path": "data.npz"}, "model": "mlp"}, base)
        old, new = (list(settings_of(Config(**own))) for own in (before, with_settings(before, change)))
        varied |= {setting.key.replace(".0.", ".") for setting in new if setting not in old}
    claims = {key for key, effect in EFFECTS.items() if effect != Effect.BITS}
    assert {key for key in claims if not any(f"{own}.".startswith(f"{key}.") for own in varied)} == set()


def trained(lab, way, settings, monkeypatch):
    """Return fold 1's fingerprint, and whether it was stacked."""
    lab.config(settings)
    monkeypatch.setenv(EAGER, str(int(way == "eager")))
    done = lab.sweep() if way == "stacked" else lab.train("--fold", 1)
    return done.json["folds"][0]["fingerprint"], "Stacked: " in done.stderr and "outside" not in done.stderr


@pytest.mark.parametrize("kind", one_in(4, KINDS))
def test_those_fields_give_one_fingerprint_eager_traced_and_stacked(lab, monkeypatch, kind):
    write, base, changes = KINDS[kind]
    write(lab)
    expected, _ = trained(lab, "eager", base, monkeypatch)
    assert trained(lab, "eager", base | {"seed": 2}, monkeypatch)[0] != expected

    draws = random.Random(kind)
    for way in ("eager", "traced", "stacked")[: 2 if kind == "videos" else 3]:
        pending = draws.sample(changes, len(changes))
        while pending:  # several at once, as far as they concern other sections
            together, sections = {}, set()
            for change in pending[: draws.randint(4, 9)]:
                if sections.isdisjoint(own := {key.partition(".")[0] for key in change}):
                    together, sections = together | change, sections | own
                    pending.remove(change)
            fingerprint, is_stacked = trained(lab, way, with_order(base, together), monkeypatch)
            assert fingerprint == expected, (way, together)
            assert is_stacked == (way == "stacked") or kind in NOT_STACKED, together


def with_order(base, change):
    """A change comes after all of the base, so that a whole section takes the place of the base's keys in it."""
    return {key: value for key, value in base.items() if key not in change} | change


@pytest.mark.parametrize("split", DRAWN, ids=lambda split: split.get("kind", "holdout"))
def test_a_split_counts_by_its_rows_however_they_were_drawn(lab, monkeypatch, split):
    lab.config({"model": MODEL, "split": split})
    drawn = lab.sweep()
    rows = RunFolder(drawn.run).splits().folds[1, 0, 0]
    np.savez(lab.path / "folds.npz", train_idx=rows.train, test_idx=rows.held_out)
    given = {"model": MODEL, "split": {"path": "folds.npz"}}
    for way in ("eager", "traced"):
        assert trained(lab, way, given, monkeypatch)[0] == drawn.json["folds"][0]["fingerprint"]
    assert lab.train("--reuse", drawn.run).fold["reused_from"]


def test_other_values_or_rows_are_never_reused(lab):
    data = blobs()
    lab.data(**data, other=data["x"][::-1], labels=data["y"][::-1], group=range(96), weight=data["y"] + 1.0)
    lab.config({"data.inputs": "x", "data.targets": "y", "split.folds": 2, "train.shard_size": 16})
    np.savez(lab.path / "test.npz", **blobs(seed=1))
    first = lab.train(out="first").fold["fingerprint"]
    for settings in [
        *({"data.inputs": "other"}, {"data.targets": "labels"}, {"data.groups": "group"}, {"data.weights": "weight"}),
        *({"split.seed": 1}, {"split.folds": 3}, {"split.inner": 0.2}, {"split.test": 0.2}, {"split.kind": "kfold"}),
        *({"split.repeats": 2}, {"split.nested": 2}, {"split.test": "test.npz"}, {"data.id": "group"}),
        *({"warm_start.path": "first"}, {"train.epochs": 1}, {"evaluation.rank_by": "loss", "data.preload": False}),
    ]:
        done, fresh = lab.train("--reuse", "first", settings=settings), lab.train(settings=settings)
        assert done.bits() == fresh.bits(), settings
        assert bool(done.fold["reused_from"]) == (fresh.fold["fingerprint"] == first), settings
