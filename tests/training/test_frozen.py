"""Frozen weights cost once, and leaving them out moves no bit."""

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


def as_released():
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
    fresh, whole = lab.train(), lab.train(hook=as_released)
    lab.train(out="run", hook=lambda: [as_released(), signal_after(6)()], status=130)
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
    assert "frozen weights are not those" in lab.refusal(out="run")


def test_frozen_weights_from_a_warm_start_reach_every_rank_and_a_resume(lab):
    torch.save((start := save_base(lab, 1)).state_dict(), lab.path / "start.pt")
    lab.config(ADAPTED | {"warm_start.path": "start.pt"})
    done = lab.check_promise(threads=())
    assert (done.weights["base.0.weight"] == start.base[0].weight.numpy()).all()
    assert agreed(on_ranks(lab, 2)).bits() == done.bits()


def test_a_model_that_thaws_or_writes_them_is_followed_or_refused(lab):
    thawing = lab.train(settings={"model": part("methods:Thawing")})
    assert "Thawing may thaw them" in thawing.stderr
    assert "optimizer/exp_avg/base.0.weight" in load_file(thawing.folder / "checkpoint.safetensors")
    assert "now has a gradient" in lab.refusal(settings={"model": part("methods:ThawedFromOutside")})
    assert 'train() writes to the parameter "base.2.bias"' in lab.refusal(settings={"model": part("methods:Merging")})
