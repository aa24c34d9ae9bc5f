"""What users are told of whole-batch losses, phases, LightningModules and Datasets, and what they see of the steps."""

import json
import signal

import numpy as np
import pytest
import torch

import parallel_trainer as pt
from parallel_trainer.config.keys import with_settings
from parallel_trainer.config.schema import Config
from parallel_trainer.storage.fold.checkpoint import Checkpoints
from tests.support.cases import CONTRASTIVE, COX, GAN, LIGHTNING
from tests.support.faults import on_call
from tests.support.lab import BASE, crash, part, read_h5, signal_after
from tests.support.parts import methods

WATCHING = """
import json, torch
def note(event, model):
    with open("seen.jsonl", "a") as file:
        print(json.dumps([event.kind, event.step, model[0].weight.sum().item(), model.training]), file=file)
    torch.nn.init.zeros_(model[0].weight)
"""


def lines_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (GAN | {"loss": "mse"}, "loss has no effect beside phases"),
        (GAN | {"optimizer.lr": 0.1}, "optimizer.lr has no effect beside phases"),
        (GAN | {"train.batches_per_round": 2}, "batches_per_round to 1"),
        (GAN | {"phases.0.every": 2}, "train nothing"),
        (GAN | {"phases.1.name": "critic"}, "two phases"),
        (GAN | {"schedule": "sched_9x1e-2"}, "one rate for all phases"),
        (LIGHTNING | {"schedule": "cosine"}, "configure_optimizers decides"),
        (COX | {"data.normalize_targets": "standard"}, "as they are"),
        ({"loss": {"name": "model", "whole_batch": True}}, "see one shard"),
        ({"loss": {"name": "mse", "max_rows": 9}}, "for a whole-batch loss"),
        ({"data.targets": []}, "need targets"),
        ({"layers": [{"name": "0", "optimizer": {"clip_norm": 1.0}}]}, "concerns the whole step"),
        ({"evaluation.better": {"accuracy": "higher"}}, "Write log/accuracy"),
        ({"data": {"dataset": "a.py:b", "validation": "a.py:c"}}, "split.folds has no effect"),
    ],
)
def test_settings_that_would_have_no_effect_are_refused(settings, words):
    with pytest.raises(ValueError, match=words):
        Config.model_validate(with_settings(BASE, settings))


def test_whole_batch_refuses_what_it_cannot_join(lab):
    lab.config(CONTRASTIVE | {"train.epochs": 1})
    assert "cannot be cut into shards" in lab.refusal(settings={"loss.whole_batch": False})
    stacked = {"model": part("methods:Stacked"), "loss.name": part("methods:spread")}
    assert "as a pair, and not concatenated" in lab.refusal(settings=stacked)
    assert "Compare rows with each other in the loss" in lab.refusal(
        settings=stacked | {"model": part("methods:Similarities")}
    )


def test_an_item_without_a_target_is_all_inputs(lab):
    data = {"dataset": part("methods:pairs"), "targets": []}
    lab.config(CONTRASTIVE | {"data": data, "model": part("methods:Twins"), "train.epochs": 1})
    assert "agrees with predict" in lab.command("export", lab.train().run, "--output", "exported").stderr


def test_a_lightning_module_is_not_extended_since_it_knows_its_length(lab):
    lab.config(LIGHTNING | {"train.epochs": 1})
    lab.train(out="run")
    assert "train.epochs" in lab.refusal("--epochs", 2, out="run")


def test_an_embedding_is_not_taken_for_class_scores(lab):
    arcface = {"name": part("methods:ArcFace"), "args": {"size": 5}}
    lab.config({"model": {"name": part("methods:net"), "args": {"outputs": 5}}, "loss": arcface, "train.epochs": 1})
    done = lab.sweep()
    assert list(done.json["folds"][0]["metrics"]) == ["loss"]
    kept = read_h5(done.run / "trial-1/out-of-fold.h5")
    assert (kept["predictions"] == kept["outputs"]).all()
    assert "5 outputs for 3 classes" in lab.refusal(settings={"metrics": ["accuracy"]})
    assert "needs class scores" in lab.refusal(settings={"metrics": ["accuracy"], "model.returns": "raw"})


def test_a_logged_figure_chooses_an_epoch_once_its_direction_is_known(lab):
    lab.config(CONTRASTIVE | {"train.epochs": 4, "evaluation.monitor": "log/matched"})
    assert "evaluation.better" in lab.refusal()
    done = lab.train(settings={"evaluation.better": {"log/matched": "higher"}})
    assert done.fold["best_epoch"] == 1 + np.argmax([line["validation"]["log/matched"] for line in done.history])


def test_phases_that_leave_layers_untrained_are_named(lab):
    lab.config(GAN | {"phases.0.layers": ["critic.0"], "train.epochs": 1})
    assert "No phase trains critic.1.weight" in lab.refusal()
    done = lab.train(settings={"train.strict": False})
    assert "No phase trains critic.1.weight" in done.json["warnings"][0]
    lab.command("predict", done.run, "data.npz", "--output", "samples.h5")
    assert read_h5(lab.path / "samples.h5")["predictions"].shape == (96, 6)


def test_a_layer_that_a_lightning_module_put_in_eval_mode_stays_so(lab):
    lab.config(LIGHTNING | {"train.epochs": 2})
    assert lab.train().weights["body.1.running_mean"].any()
    assert not lab.train(settings={"model.name": part("lit:PartlyInEval")}).weights["body.1.running_mean"].any()


def test_what_lightning_would_do_and_the_trainer_does_not_is_named(lab):
    lab.config(LIGHTNING | {"train.epochs": 1})
    said = lab.train(settings={"model.name": part("lit:Hooked")}).stderr
    assert "not called: on_train_epoch_end, train_dataloader." in said
    assert "largest will not be logged" in said
    for name in ("Manual", "TwoOptimizers"):
        assert "`phases`" in lab.refusal(settings={"model.name": part(f"lit:{name}")})
    records = {"model.name": part("lit:Autoencoder"), "data": {"dataset": part("lit:records")}, "train.epochs": 2}
    first, second = (line["validation"]["loss"] for line in lab.train(settings=records, threads=2).history)
    assert second < first


def test_steps_reach_a_file_tensorboard_callbacks_and_the_report_once(lab):
    lab.write("watching.py", WATCHING)
    logging = {"logging": {"every_steps": 2, "tensorboard": True}, "checkpoint.every_seconds": 0}
    lab.config({"model": part("methods:net"), **logging})
    done = lab.train(threads=2, settings={"callbacks": ["watching.py:note"]})
    steps, seen = lines_of(done.folder / "steps.jsonl"), lines_of(lab.path / "seen.jsonl")
    assert [(line["step"], line["epoch"], line["lr"]) for line in steps] == [
        (n, 1 + (n > 4), 0.01) for n in (2, 4, 6, 8)
    ]
    assert [line for kind, line, *_ in seen if kind == "step"] == steps
    assert [kind for kind, *_ in seen[-3:]] == ["step", "epoch", "fold"]
    assert [rest for _, _, *rest in seen[-3:]] == [[pytest.approx(done.weights["0.weight"].sum(), abs=1e-5), False]] * 3
    assert done.fold["fingerprint"] == lab.train(settings={"logging": {}}).fold["fingerprint"]
    lab.train(out="run", hook=on_call(Checkpoints, "save", 4, crash), status=-signal.SIGKILL)
    assert len(lines_of(lab.path / "run/trial-1/fold-1/steps.jsonl")) == 2  # one more than the checkpoint has
    resumed = lab.train(out="run")
    assert resumed.bits() == done.bits()
    (events,) = (resumed.folder / "tensorboard").iterdir()
    assert events.read_bytes().count(b"steps/gradient_norm") == 4
    lab.command("report", "run")
    assert "gradient_norm, of single batches" in (lab.path / "run/report.html").read_text()


def test_a_second_dataset_is_the_only_fold(lab):
    sides = {"dataset": {"count": 40}, "validation": {"count": 20, "start": 40}}
    lab.config(
        {"data": {key: {"name": part("methods:rows"), "args": args} for key, args in sides.items()}, "split": {}}
    )
    done = lab.sweep()
    assert done.predictions["targets"].tolist() == methods.rows(20, 40).tensors[1].tolist()
    assert read_h5(done.run / "splits.h5")["fold-1"]["train"].tolist() == list(range(40))
    lab.train(out="run", hook=signal_after(2), status=130)
    assert lab.train(out="run", threads=2).bits() == done.bits()


def test_the_api_takes_two_datasets_and_gives_a_callback_the_model(lab):
    models, config = [], {"train": {"epochs": 1}, "model": {"frozen": ["log_scale"]}, "loss": CONTRASTIVE["loss"]}
    data, callbacks = (methods.rows(40), methods.rows(20, 40)), [lambda event, model: models.append(model)]
    result = pt.train(
        config, model=part("methods:TwoTowers"), data=data, callbacks=callbacks, out=lab.path / "run", progress=False
    )
    outputs = read_h5(result.folds[0].predictions)["outputs"]
    assert [model.log_scale.item() for model in models] == [1, 1]
    np.testing.assert_allclose(models[0](data[1].tensors[0]).first.detach(), outputs["first"], atol=1e-6)


def test_a_data_loader_and_a_breakpoint_are_told_what_to_do(lab):
    for data in (methods.loader(), (methods.loader(), methods.loader())):
        with pytest.raises(pt.InputError, match=r"loader\.dataset"):
            pt.train(data=data, model=torch.nn.Linear(6, 3))
    assert "loader.dataset" in lab.refusal(settings={"data": {"dataset": part("methods:loader")}})
    error = lab.train(threads=2, settings={"model": part("methods:Stopping")}, status=1).fold["error"]
    assert "breakpoint() was called at" in error
    assert "--debug" in error
