"""Every config key either changes a fold's key, or is listed here with the reason why it need not."""

import pytest
from pydantic import BaseModel

from parallel_trainer.config.error_messages import section_in
from parallel_trainer.config.schema import Config, Metric
from parallel_trainer.config.sections import Part
from parallel_trainer.experiment.fold_keys import FoldKeys
from parallel_trainer.storage.run.folder import RunFolder
from tests.support.lab import blobs

NEED_NOT = {
    "the data's digest": "data.path data.inputs data.exclude data.targets data.groups data.weights data.categorical "
    "data.row_axis data.table data.images data.allow_pickle sequences.labels sequences.validation "
    "sequences.index sequences.catalogue",
    "the fold's rows": "split",
    "the digest of its weights": "warm_start.path warm_start.trial",
    "the settings that it stands for": "strategy",
    "the fold is scored again": "data.id metrics",
    "a longer fold goes on from a shorter one": "train.epochs",
    "it moves no bit": "data.preload data.cache evaluation.rank_by checkpoint workers logging callbacks",
}
REQUIRED = {"name": "module:x", "loss": Part(name="module:x")}


def leaves(section, path=()):
    for name, field in section.model_fields.items():
        inner = section_in(field.annotation)
        yield from leaves(inner, (*path, name)) if inner else [(*path, name)]


def with_value(section, own, path, value):
    """Set a key without any check, and make the sections on the way to it."""
    own = (
        own
        if isinstance(own, BaseModel)
        else section.model_construct(**{key: value for key, value in REQUIRED.items() if key in section.model_fields})
    )
    name, *rest = path
    if rest:
        field, inner = section.model_fields[name], getattr(own, name, None)
        is_list = "list[" in str(field.annotation)
        value = with_value(section_in(field.annotation), inner[0] if is_list and inner else inner, rest, value)
        value = [value] if is_list else value
    return own.model_copy(update={name: value})


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_every_setting_is_in_the_key_or_is_known_not_to_need_it(lab):
    run = RunFolder.open(lab.train().run)

    def key_of(config):
        keys = FoldKeys(run)
        keys.config = lambda number: config
        return keys.of_trial(1)

    def key_with(path, number):
        typed = {"args": {"a": number}, "input_types": {"x": number}, "warmup": number}
        value = typed.get(path[-1], f"module:value_{number}")
        return key_of(with_value(Config, run.config(1), path, value))

    outside = {".".join(path) for path in leaves(Config) if key_with(path, 1) == key_with(path, 2)}
    listed = " ".join(NEED_NOT.values()).split()
    assert outside == {
        key for key in map(".".join, leaves(Config)) if f"{key}.".startswith(tuple(f"{own}." for own in listed))
    }

    steered = with_value(Config, run.config(1), ("evaluation", "monitor"), "accuracy")
    named = with_value(Config, steered, ("metrics", "label"), "accuracy")
    for name in Metric.model_fields.keys() - {"label"}:
        assert key_of(with_value(Config, named, ("metrics", name), {"a": 1} if name == "args" else "other")) != key_of(
            named
        )


def test_what_is_outside_the_key_gives_a_fresh_runs_fingerprint_and_is_reused_only_if_that_is_the_same(lab):
    data = blobs()
    lab.data(**data, other=data["x"][::-1], labels=data["y"][::-1], group=range(96), weight=data["y"] + 1.0)
    lab.config({"data.inputs": "x", "data.targets": "y", "split.folds": 2, "train.shard_size": 16})
    first = lab.train(out="first").fold["fingerprint"]
    for settings in [
        *({"data.inputs": "other"}, {"data.targets": "labels"}, {"data.groups": "group"}, {"data.weights": "weight"}),
        *({"split.seed": 1}, {"split.folds": 3}, {"split.inner": 0.2}, {"split.test": 0.2}, {"split.kind": "kfold"}),
        *({"split.repeats": 2}, {"split.nested": 2}, {"split.test": "data.npz"}, {"data.id": "group"}),
        *({"warm_start.path": "first"}, {"train.epochs": 1}, {"evaluation.rank_by": "loss", "data.preload": False}),
    ]:
        done, fresh = lab.train("--reuse", "first", settings=settings), lab.train(settings=settings)
        assert done.bits() == fresh.bits(), settings
        assert bool(done.fold["reused_from"]) == (fresh.fold["fingerprint"] == first), settings
