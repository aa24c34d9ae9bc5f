"""Frozen weights cost once, and leaving them out does not change the result."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from parallel_trainer.storage.files.tensors import read_weights
from parallel_trainer.training.fold import freezing
from tests.support.lab import part, signal_after
from tests.support.parts import methods
from tests.support.ranks import agreed, on_ranks

BASE_BYTES = sum(parameter.nbytes for parameter in methods.Adapted().base.parameters())
ADAPTED = {"model": {"name": part("methods:Adapted")}, "optimizer.lr": 0.3, "train.epochs": 3}


def keeping_them():
    freezing._FEWEST_BYTES = 2**60


def copies_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / BASE_BYTES


def save_base(lab, seed):
    torch.manual_seed(seed)
    torch.save((model := methods.Adapted()).base.state_dict(), lab.path / "base.pt")
    return model


@pytest.mark.parametrize("optimizer", ["adadelta", "torch.optim:Adagrad"])
def test_a_checkpoint_that_holds_them_goes_on_to_the_same_bits_without_them(lab, optimizer):
    lab.config(ADAPTED | {"optimizer": {"name": optimizer, "clip_norm": 0.1}, "train.ema": 0.5})
    fresh, whole = lab.train(), lab.train(hook=keeping_them)
    lab.train(out="run", hook=lambda: [keeping_them(), signal_after(6)()], status=130)
    for done in (lab.train(out="run", threads=2), fresh):
        assert (done.fold["fingerprint"], done.history) == (whole.fold["fingerprint"], whole.history)
    assert copies_in(fresh.folder) < 1.3 < 4 < copies_in(whole.folder)
    assert "are left out of gradients" in fresh.stderr


def test_a_fold_holds_them_once_or_else_its_run_does(lab):
    save_base(lab, 0)
    lab.config(ADAPTED | {"model.args.base": "base.pt", "evaluation.monitor": "accuracy"})
    each, once = lab.sweep(out="each"), lab.sweep(out="once", settings={"checkpoint.frozen_once": True})
    assert each.json["fingerprint"] == once.json["fingerprint"]
    assert copies_in(each.run) < 3 * 1.3
    assert copies_in(once.run) < 1.4
    (best, *_) = each.run.rglob("best.safetensors")
    names = load_file(best.with_name("weights.safetensors")).keys()
    assert names == methods.Adapted().state_dict().keys() == read_weights(best).keys()
    tested = [lab.command("test", done.run, "--epoch", "best", "--json").json["fingerprint"] for done in (each, once)]
    assert tested[0] == tested[1]
    reused = lab.sweep("--reuse", "once", settings={"checkpoint.frozen_once": True})
    assert not reused.trained
    shutil.rmtree(once.run / "frozen")
    assert lab.command("test", reused.run, "--json").json["fingerprint"] == each.json["fingerprint"]
    assert "Damaged" in lab.command("test", "once", status=2).stderr
    assert lab.sweep(out="once", settings={"checkpoint.frozen_once": True}).bits() == reused.bits()


def test_a_resume_refuses_other_frozen_weights(lab):
    save_base(lab, 0)
    lab.config(ADAPTED | {"model.args.base": "base.pt"})
    lab.train(out="run", hook=signal_after(3), status=130)
    save_base(lab, 1)
    assert "base.pt, which the code reads, changed" in lab.refusal(out="run")
    (lab.path / "run/reads.jsonl").unlink()  # as in an older folder
    assert "frozen weights are not those" in lab.refusal(out="run")


def test_frozen_weights_from_a_warm_start_reach_every_rank_and_a_resume(lab):
    torch.save((start := save_base(lab, 1)).state_dict(), lab.path / "start.pt")
    lab.config(ADAPTED | {"warm_start.path": "start.pt"})
    done = lab.check_promise(threads=())
    assert (done.weights["base.0.weight"] == start.base[0].weight.numpy()).all()
    assert agreed(on_ranks(lab, 2)).bits() == done.bits()


UNFREEZING = """
from torch import nn

def unfreeze(model):
    model.base.requires_grad_()

class Frozen(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base, self.head = nn.Linear(6, width).requires_grad_(False), nn.Linear(width, 3)
    def forward(self, x):
        return self.head(self.base(x))

class InForward(Frozen):
    def forward(self, x):
        unfreeze(self)
        return super().forward(x)

class InTrain(Frozen):
    def train(self, mode=True):
        unfreeze(self)
        return super().train(mode)

class InSetEpoch(Frozen):
    def set_epoch(self, epoch):
        if epoch >= 2:
            unfreeze(self)
"""
WIDTHS = 8, 40_000  # the larger frozen part takes more than 1 MiB


def unfreezing(lab, kind, width):
    lab.write("own.py", UNFREEZING)
    return {"model": {"name": f"own.py:{kind}", "args": {"width": width}}, "train.shard_size": 8}


@pytest.mark.parametrize("width", WIDTHS)
def test_set_epoch_and_a_layer_rule_unfreeze_them_alike(lab, width):
    by_hook = lab.train(settings=unfreezing(lab, "InSetEpoch", width), threads=2)
    by_rule = lab.train(
        settings=unfreezing(lab, "Frozen", width) | {"layers": [{"name": "base", "train_from_epoch": 2}]}
    )
    never = lab.train(settings=unfreezing(lab, "Frozen", width))
    assert by_hook.history == by_rule.history
    assert by_hook.history[0] == never.history[0]
    assert (by_hook.weights["base.weight"] != never.weights["base.weight"]).any()
    assert ("set_epoch may unfreeze them" in by_hook.stderr) == (width == WIDTHS[1])


@pytest.mark.parametrize("kind", ["InForward", "InTrain"])
@pytest.mark.parametrize(("width", "threads"), [(WIDTHS[0], 2), (WIDTHS[1], 1)])
def test_unfreezing_them_elsewhere_is_refused_at_any_size(lab, kind, width, threads):
    error = lab.refusal(settings=unfreezing(lab, kind, width), threads=threads)
    assert '"base.weight" was frozen when the model was built' in error
    assert "set_epoch" in error


def test_a_model_that_writes_them_is_refused(lab):
    assert 'train() writes to the parameter "base.2.bias"' in lab.refusal(settings={"model": part("methods:Merging")})
