"""Whole-batch losses, phases, other optimizers and a LightningModule, each beside a plain loop on unsplit batches."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from parallel_trainer.objectives.survival import Cox, concordance
from tests.support.cases import CONTRASTIVE, COX, GAN, LIGHTNING, SAM, SURVIVAL
from tests.support.lab import part, read_h5
from tests.support.parts import lit, methods
from tests.support.plain_loop import IN_ORDER, batches_of, distance, initial_weights, plain_loop

EXACT = {**IN_ORDER, "train.shard_size": 3, "model.args.noisy": False}
SGD = {"optimizer": {"name": "sgd", "lr": 0.1}}


def trained(lab, settings, model):
    """Return the run, having given `model` the weights that it began with."""
    lab.config({**settings, **EXACT})
    done = lab.train(threads=2, hook=initial_weights)
    model.double().load_state_dict(load_file(lab.path / "initial.safetensors"), strict=False)
    return done


def held_out(done):
    rows, data = done.predictions["rows"], np.load(done.cwd / "data.npz")
    return torch.from_numpy(data["x"][rows]).double(), torch.from_numpy(data["y"][rows])


def partial_likelihood(risks, targets, weights=None, efron=True):
    """By its definition, one time after another."""
    (times, events), risks = targets.T, risks.reshape(-1)
    weights, total = torch.ones_like(risks) if weights is None else weights, 0
    for time in times[(events == 1) & (weights > 0)].unique():
        dead, hazards = (times == time) & (events == 1) & (weights > 0), weights * risks.exp()
        for gone in range(count := int(dead.sum())):
            at_risk = hazards[times >= time].sum() - efron * gone / count * hazards[dead].sum()
            total = total + weights[dead].mean() * at_risk.log()
        total = total - (weights * risks)[dead].sum()
    return total / (weights * events).sum()


def test_a_contrastive_loss_sees_the_whole_batch_and_the_whole_fold(lab):
    done = trained(lab, CONTRASTIVE | SGD, model := methods.TwoTowers(noisy=False))
    plain_loop(
        model, torch.optim.SGD(model.parameters(), 0.1), lambda *pair: methods.info_nce(*pair)["nce"], batches_of(done)
    )
    assert distance(done, model) < 1e-10
    assert "Warning" not in done.stderr
    expected = methods.info_nce(model(held_out(done)[0]), None)
    loss, matched = expected["nce"].item(), expected["log"]["matched"].double().mean().item()
    assert done.fold["metrics"] == pytest.approx(
        {"loss": loss, "loss/nce": loss, "log/matched": matched, "log/rows": 32}
    )
    limited = lab.train(settings={"loss.max_rows": 20})
    assert "at most 20" in limited.stderr
    halves = [methods.info_nce(model(held_out(done)[0][first::2]), None)["nce"].item() for first in (0, 1)]
    assert limited.fold["metrics"]["loss"] == pytest.approx(np.mean(halves))


def test_cox_has_exact_risk_sets_and_folds_with_equally_many_events(lab):
    lab.data(**SURVIVAL, y=np.stack([SURVIVAL["time"], SURVIVAL["event"]], axis=1))
    done = trained(lab, COX | SGD, model := methods.net(1, noisy=False))
    plain_loop(model, torch.optim.SGD(model.parameters(), 0.1), partial_likelihood, batches_of(done))
    assert distance(done, model) < 1e-10
    x, y = held_out(done)
    expected = {"loss": partial_likelihood(model(x), y).item(), "concordance": concordance(model(x), y)}
    assert done.fold["metrics"] == pytest.approx(expected)
    folds = [fold for name, fold in read_h5(done.run / "splits.h5").items() if name[-1].isdigit()]
    assert [SURVIVAL["event"][fold["held_out"]].sum() for fold in folds] == [24] * 3
    assert "[TIME, EVENT]" in lab.refusal(settings={"data.targets": ["event", "time"]})


@pytest.mark.parametrize("seed", range(6))
def test_cox_and_concordance_follow_their_definitions_with_ties_and_weights(seed):
    draw, rows = np.random.default_rng(seed).integers, 5 + 13 * seed
    targets = torch.tensor(np.stack([draw(6, size=rows), draw(3, size=rows) > 0], axis=1)).double()
    risks, weights = torch.tensor(draw(9, size=rows) / 4), torch.tensor(draw(4, size=rows) / 2) if seed % 2 else None
    for ties in ("efron", "breslow"):
        total, events = Cox(ties)(risks + 1000, targets, weights)
        assert total / events == pytest.approx(partial_likelihood(risks, targets, weights, ties == "efron"))
    (times, events), shares = targets.T, torch.ones(rows) if weights is None else weights
    outlives = (times[:, None] < times) | ((times[:, None] == times) & (events == 0))
    pairs = outlives * (events * shares)[:, None] * shares
    expected = (pairs * (torch.sign(risks[:, None] - risks) + 1) / 2).sum() / pairs.sum()
    assert concordance(risks, targets, weights) == pytest.approx(expected.item())


def test_two_phases_train_a_gan_and_log_their_steps(lab):
    done = trained(lab, GAN | {"logging.every_steps": 3}, model := methods.Gan(noisy=False))
    critic = torch.optim.Adam(model.critic.parameters(), 0.02)
    generator, lines = torch.optim.SGD(model.generator.parameters(), 0.1, 0.5), []
    for step, (x, _) in enumerate(batches_of(done) * 2, 1):
        model.zero_grad()
        (first := sum(term.mean() for term in methods.critic_loss(model, x, None).values())).backward()
        critic.step()
        with torch.no_grad():
            methods.clip_critic(model)
        if step % 3 == 0:
            model.zero_grad()
            (second := methods.generator_loss(model, x, None)).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.generator.parameters(), 0.1)
            generator.step()
            lines.append([step, first.item(), second.item(), norm.item(), 0.1])
    assert distance(done, model) < 1e-10
    logged = map(json.loads, (done.folder / "steps.jsonl").read_text().splitlines())
    names = "step", "loss/critic", "loss/generator", "gradient_norm/generator", "lr/generator"
    np.testing.assert_allclose([[line[name] for name in names] for line in logged], lines)
    assert done.fold["metrics"]["loss/generator"] == pytest.approx(
        methods.generator_loss(model, *held_out(done)).item()
    )


@pytest.mark.parametrize("kind", ["Sam", "ClosureFirstSam", "InsistentSam"])
def test_sam_gets_a_closure_over_the_whole_batch(lab, kind):
    done = trained(lab, SAM | {"optimizer.name": part(f"methods:{kind}")}, model := methods.net(noisy=False))
    sam = methods.Sam(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01)
    for x, y in batches_of(done) * 2:
        sam.zero_grad()
        (closure := lambda x=x, y=y: functional.cross_entropy(model(x), y).backward())()
        sam.step(closure)
    assert distance(done, model) < 1e-10
    assert "is given a closure" in done.stderr


def test_an_optimizer_that_assigns_to_data_moves_the_weights(lab):
    optimizer = {"name": part("methods:Assigning"), "lr": 0.1}
    done = trained(
        lab, {"model": {"name": part("methods:net")}, "optimizer": optimizer}, model := methods.net(noisy=False)
    )
    plain_loop(model, torch.optim.SGD(model.parameters(), 0.1), functional.cross_entropy, batches_of(done))
    assert distance(done, model) < 1e-10


def test_muon_beside_adamw_follows_the_schedule_and_one_clipping(lab):
    settings = {
        "model": {"name": part("methods:net")},
        "optimizer": {"name": "adamw", "lr": 0.01, "clip_norm": 0.1},
        "schedule": "linear",
        "layers": [{"name": "0.weight", "optimizer": {"name": "torch.optim:Muon", "lr": 0.05}}],
    }
    done = trained(lab, settings, model := methods.net(noisy=False))
    first, *rest = model.parameters()
    optimizers = torch.optim.Muon([first], 0.05), torch.optim.AdamW(rest, 0.01)
    for step, (x, y) in enumerate(batches_of(done) * 2):
        model.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * (1 - step / 8)
            optimizer.step()
    assert distance(done, model) < 1e-10


@pytest.mark.parametrize("whole_batch", [False, True])
def test_a_losses_own_parameters_are_trained_and_saved(lab, whole_batch):
    loss, arcface = {"name": part("methods:ArcFace"), "whole_batch": whole_batch}, methods.ArcFace().double()
    done = trained(lab, {"model": {"name": part("methods:net")}, "loss": loss} | SGD, model := methods.net(noisy=False))
    arcface.centres.weight.data = load_file(lab.path / "initial.safetensors")["loss/centres/weight"]
    plain_loop(model, torch.optim.SGD([*model.parameters(), *arcface.parameters()], 0.1), arcface, batches_of(done))
    model.register_parameter("loss/centres/weight", arcface.centres.weight)
    assert distance(done, model) < 1e-10
    assert lab.command("test", done.run, "--json").fold["fingerprint"] == done.fold["fingerprint"]
    lab.command("predict", done.run, "data.npz", "--output", "predicted.h5")


@pytest.mark.parametrize("plateau", [False, True])
def test_a_lightning_module_trains_by_its_own_steps_and_schedulers(lab, plateau):
    settings = LIGHTNING | {"train.epochs": 3, "model.args": {"plateau": plateau}, "split.inner": 0}
    done = trained(lab, settings, model := lit.Classifier(noisy=False))
    groups = [{"params": model.body.parameters()}, {"params": model.head.parameters(), "lr": 0.03}]
    optimizer, kinds, (x, y) = torch.optim.AdamW(groups, lr=0.01), torch.optim.lr_scheduler, held_out(done)
    by_step = None if plateau else kinds.CosineAnnealingLR(optimizer, 12)
    by_epoch = kinds.ReduceLROnPlateau(optimizer, "max", patience=0) if plateau else kinds.StepLR(optimizer, 1, 0.5)
    for epoch in range(3):
        for at, (inputs, target) in enumerate(batches_of(done)):
            optimizer.zero_grad()
            (functional.cross_entropy(model(inputs), target) * (1 + (4 * epoch + at) / 10 + at % 2)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            by_step and by_step.step()
        loss = functional.cross_entropy(model(x), y).item()
        by_epoch.step(*[loss] * plateau)
    assert distance(done, model) < 1e-10
    assert done.fold["optimistic"] == plateau
    precision = (y[model(x).argmax(1) == 1] == 1).double().mean().item()
    expected = {"loss": loss, "log/val_loss": loss, "log/precision": precision, "log/epoch": 2}
    assert done.fold["metrics"] == pytest.approx(expected)
    assert done.history[0]["train"]["log/train_loss"] == pytest.approx(done.history[0]["train"]["loss"])
