"""What must run on a GPU: every case of the matrix, and the other optimizers, the sequences and the recipes."""

import functools
import shutil

from parallel_trainer.config import yaml_text
from parallel_trainer.config.keys import with_settings
from parallel_trainer.config.loading import read_config
from tests.support.cases import CASES, LONG, use_case
from tests.support.lab import ROOT, part
from tests.support.videos import write_recordings


def _case(name, lab):
    use_case(lab, name, **{"train.epochs": 2} if CASES[name][1].get("train") == LONG["train"] else {})


def _optimizer(settings, lab):
    lab.config({"model": part("models:parametrized"), "optimizer": settings, "train.epochs": 1})


def _stream(loss, lab):
    write_recordings(lab)
    lab.config(
        {
            "data": {"path": "recordings.h5"},
            "sequences": {"labels": "labels.h5", "length": 4, "truncate": 3, "loss": loss},
            "sampler": "sequential",
            "model": {"name": "lstm", "args": {"hidden": 4, "layers": 2, "dropout": 0.2}},
            "train": {"epochs": 1, "epoch_size": 4, "batch_size": 3, "shard_size": 1, "metrics": True},
            "metrics": ["log_loss"],
        }
    )


def _recipe(path, lab):
    shutil.copytree(path.with_name("recipes"), lab.path / "recipes")
    short = {"train": {"epochs": 1, "epoch_size": 3, "batch_size": 12, "shard_size": 4}, "train.drop_last": False}
    lab.write("config.yaml", yaml_text.dump(with_settings(read_config(path).document, short)))


_OPTIMIZERS = {
    "asgd": {"name": "asgd", "lr": 0.1},
    "caffe_sgd": {"name": "caffe_sgd", "lr": 0.1},
    "lbfgs": {"name": "lbfgs", "max_iter": 2},
    "cg": {"name": "cg", "max_iter": 2},
    "rmsprop": {"name": "torch.optim:RMSprop", "lr": 0.01},
}

GPU_CASES = {
    **{name: functools.partial(_case, name) for name in CASES},
    **{name: functools.partial(_optimizer, settings) for name, settings in _OPTIMIZERS.items()},
    **{f"a stream, {loss}": functools.partial(_stream, loss) for loss in ("mean", "sum")},
    **{path.name: functools.partial(_recipe, path) for path in sorted(ROOT.glob("configs/*.yaml"))},
}
"""By name, a function that puts the experiment in a lab."""
