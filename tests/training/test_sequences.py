"""Recordings and videos: the promise, the arithmetic of time, and the sources."""

import csv
import itertools
import os
import runpy
import shutil
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from parallel_trainer import CumulativeSum, InitUpdate, InputCoupler
from parallel_trainer.config.schema import Config
from parallel_trainer.data.sequences.source import SequenceSource
from parallel_trainer.models.built_in import Recurrent, Stepwise
from parallel_trainer.training.passes.shard import ShardPasses
from tests.support.faults import on_call
from tests.support.lab import blobs, part, read_h5
from tests.support.parts import videos as models
from tests.support.plain_loop import distance, start_of
from tests.support.slow import one_in
from tests.support.torch7 import cases
from tests.support.videos import LENGTHS, made, write_frames, write_h5, write_lmdb, write_recordings

RECORDINGS = {
    "data": {"path": "recordings.h5"},
    "sequences": {"labels": "labels.h5", "length": 4},
    "model": {"name": "lstm", "args": {"hidden": 4, "layers": 2, "dropout": 0.2}},
    "train": {"epochs": 2, "epoch_size": 4, "batch_size": 3, "shard_size": 1},
}
FRAMES = {
    **RECORDINGS,
    "data": {"path": "frames"},
    "sequences": {"labels": "labels.h5", "length": 3, "per_step": True, "crop": [5, 6], "flip": True},
    "sequences.pixel_mean": [120, 110, 100],
    "model": part("videos:frame_model"),
}
EXACT = {"train.precision": "float64", "optimizer": {"name": "sgd", "lr": 0.1}}
SAMPLERS = [
    {"name": "permuted"},
    {"name": "balanced", "background_weight": 0.5},
    {"name": "sequential"},
    {"name": "sequential_batch", "stride": 2, "at_end": "pad"},
    {"name": "replay_memory", "memory_size": 5},
    {"name": "adaptive_memory", "memory_size": 5},
    {"name": "uniformly_spaced", "windows": 2},
]


@pytest.fixture
def frames(lab):
    images, labels = made((3, 6, 8))
    write_frames(lab.path / "frames", images)
    write_h5(lab.path / "labels.h5", labels)
    lab.config(FRAMES)
    return images, labels


@pytest.mark.parametrize("sampler", one_in(6, SAMPLERS), ids=lambda sampler: sampler["name"])
def test_every_sampler_keeps_the_promise_when_killed_or_stopped_within_a_video(lab, sampler):
    write_recordings(lab)
    lab.config(
        RECORDINGS | {"sampler": sampler, "sequences.truncate": 3, "train.metrics": True, "metrics": ["log_loss"]}
    )
    reference = lab.check_promise(threads=(2, 3), stops=(1, 5))
    killed = lab.train(threads=3, hook=on_call(ShardPasses, "_begin", 2, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    assert "A new one" in killed.stderr
    assert killed.bits() == reference.bits()


def chunk_loss(outputs, labels, counts, mode):
    each = functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none").mean(2)
    return {"mean": each[counts].mean(), "sum": each.mean(0).sum(), "last": each[:, -1].mean()}[mode]


@pytest.mark.parametrize(
    ("mode", "remember"), [("mean", "both"), ("sum", "training"), ("last", "evaluation"), ("mean", "neither")]
)
def test_truncated_backpropagation_equals_a_plain_loop_that_detaches(lab, mode, remember):
    recordings, labels = write_recordings(lab)
    sequences = {"labels": "labels.h5", "length": 5, "truncate": 2, "loss": mode, "remember": remember}
    lab.config(RECORDINGS | EXACT | {"model": part("videos:Cell"), "sequences": sequences, "train.shuffle": False})
    model, done = start_of(lab, models.Cell()), lab.train(threads=3)
    x, y = (torch.from_numpy(np.concatenate(list(arrays.values()))).double() for arrays in (recordings, labels))
    video, rows = np.repeat(range(6), list(LENGTHS.values())), read_h5(done.run / "splits.h5")["fold-1"]
    starts = [row for row in rows["train"] if row + 4 < len(video) and video[row + 4] == video[row]]

    def run(windows, carry):
        outputs, state = [], None
        for piece in x[windows].split(2, dim=1):
            output, state = model(piece, state)
            outputs.append(output)
            state = state.detach() if carry else None
        return torch.cat(outputs, 1)

    optimizer, stream = torch.optim.SGD(model.parameters(), lr=0.1), itertools.cycle(starts)
    for _ in range(8):
        windows = np.array([next(stream) for _ in range(3)])[:, None] + np.arange(5)
        optimizer.zero_grad()
        chunk_loss(run(windows, remember in ("both", "training")), y[windows], ..., mode).backward()
        optimizer.step()
    assert distance(done, model) < 1e-10
    windows = np.maximum(
        rows["held_out"][:, None] - np.arange(5)[::-1], video.searchsorted(video[rows["held_out"]])[:, None]
    )
    expected = run(windows, remember in ("both", "evaluation"))[:, -1].detach()
    np.testing.assert_allclose(done.predictions["outputs"], expected, atol=1e-10)


def test_streaming_equals_a_plain_loop_that_carries_each_slots_state(lab):
    recordings, labels = write_recordings(lab)
    lab.config(RECORDINGS | EXACT | {"model.args": {"hidden": 4}, "sampler": "sequential"})
    drawn = lab.path / "drawn.npy"

    def note_videos():
        from parallel_trainer.data.samplers import WindowSampler

        shuffled = WindowSampler._shuffled_videos

        def noted(self):
            order = list(itertools.islice(shuffled(self), 30))
            np.save(drawn, [video[0] for video in order])
            return iter(order)

        WindowSampler._shuffled_videos = noted

    model, done = start_of(lab, Stepwise("LSTM", 2, 4, 1, 0, 3)), lab.train(threads=2, hook=note_videos)
    by_first_row = dict(zip(np.cumsum([0, *LENGTHS.values()]).tolist(), LENGTHS, strict=False))
    queue, slots = (by_first_row[row] for row in np.load(drawn)), [([], None)] * 3
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(8):
        losses = []
        for slot, (chunks, state) in enumerate(slots):
            if not chunks:
                name, state = next(queue), None
                pair = (torch.tensor(arrays[name]).double().split(4) for arrays in (recordings, labels))
                chunks = list(zip(*pair, strict=True))
            steps, state = model.cell(chunks[0][0][None], state)
            losses.append(
                functional.binary_cross_entropy_with_logits(model.head(steps[0]), chunks[0][1], reduction="none")
            )
            slots[slot] = chunks[1:], tuple(part.detach() for part in state)
        optimizer.zero_grad()
        torch.cat(losses).mean().backward()
        optimizer.step()
    assert distance(done, model) < 1e-10
    held_out = [by_first_row[row] for row in done.predictions["rows"] if row in by_first_row]
    whole = [model.head(model.cell(torch.tensor(recordings[name])[None])[0][0]) for name in held_out]
    np.testing.assert_allclose(done.predictions["outputs"], torch.cat(whole).detach(), atol=1e-10)


@cases("criteria", "multilabel_")
def test_losses_over_time_against_torch7(lab, case):
    logits, labels = (np.array(case[name], dtype=float).swapaxes(0, 1) for name in ("logits", "labels"))
    if logits.ndim == 2:
        logits, labels = logits.T[:, None], labels.T[:, None]
    numbers = np.arange(logits[..., 0].size, dtype=float).reshape(*logits.shape[:2], 1)
    for file, prefix in (("train.h5", "t"), ("held.h5", "h")):
        write_h5(lab.path / file, {f"{prefix}{at}": video for at, video in enumerate(numbers)})
    write_h5(lab.path / "labels.h5", {f"{prefix}{at}": video for prefix in "th" for at, video in enumerate(labels)})
    mode = "last" if "last" in case["name"] else "mean"
    lab.config(
        {
            "data": {"path": "train.h5"},
            "split": {},
            "sequences": {"labels": "labels.h5", "validation": "held.h5", "length": logits.shape[1], "loss": mode},
            "model": {"name": part("least_squares:Table"), "args": {"outputs": logits.reshape(-1, 3).tolist()}},
            "loss": "binary_cross_entropy",
            "train": {"epochs": 1, "batch_size": 2, "shard_size": 1, "precision": "float64"},
            "optimizer": {"name": "sgd", "lr": 1},
        }
    )
    for threads in (1, 3):
        done = lab.train(threads=threads)
        assert done.history[0]["train"]["loss"] == pytest.approx(case["loss"], abs=1e-9)
        gradient = (logits - done.weights["outputs"].reshape(logits.shape)).swapaxes(0, 1)
        np.testing.assert_allclose(gradient.reshape(-1), np.ravel(case["grad_logits"]), rtol=0, atol=1e-9)


def test_the_four_recurrent_layers():
    x = torch.arange(1.0, 6).view(1, 5, 1).requires_grad_()
    assert InputCoupler(3)(x)[0][1].flatten().tolist() == [0, 1, 2, 0, 4]
    assert InitUpdate(nn.Identity(), nn.Threshold(100, -1), 3)(x)[0].flatten().tolist() == [1, -1, -1, 4, -1]
    sums = CumulativeSum(3)(x)[0]
    assert sums.flatten().tolist() == [1, 3, 6, 4, 9]
    assert torch.autograd.grad(sums[0, 4], x)[0].flatten().tolist() == [0, 0, 0, 1, 1]

    model, x = models.corrective(), torch.randn(2, 7, 2)
    for layer in model.children():
        layer.reinitialise_every = 3
    expected = []
    for t in range(7):
        expected.append(
            expected[-1] + model.branches.update(x[:, t] - x[:, t - 1]) if t % 3 else model.branches.init(x[:, t])
        )
    first, state = model(x[:, :2])
    torch.testing.assert_close(torch.cat([first, model(x[:, 2:], state)[0]], 1), torch.stack(expected, 1))


def test_a_predictive_corrective_stream_keeps_the_promise_at_the_rate_that_the_config_sets(lab):
    write_recordings(lab)
    lab.config(
        RECORDINGS | {"model": part("videos:corrective"), "sampler": "sequential", "sequences.reinitialise_every": 3}
    )
    assert lab.check_promise(threads=(3,)).bits() != lab.train(settings={"sequences.reinitialise_every": 2}).bits()


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_built_in_recurrent_model_never_sees_the_padding(lab, cell):
    data, lengths = blobs(96, (5, 6)), np.arange(96) % 5 + 1
    lab.data(**data, lengths=lengths)
    lab.config({"model": {"name": cell, "args": {"hidden": 4}}, "data.inputs": ["x", "lengths"], **EXACT})
    done = lab.check_promise(threads=(3,))
    model = Recurrent(cell.upper(), 6, 4, 1, 0, 3).double()
    model.load_state_dict({name: torch.tensor(value) for name, value in done.weights.items()})
    unpadded = [model(torch.tensor(data["x"][[row], : lengths[row]]).double()) for row in done.predictions["rows"]]
    np.testing.assert_allclose(done.predictions["outputs"], torch.cat(unpadded).detach(), atol=1e-10)


def test_frames_and_lmdb_are_one_experiment_and_predict_scores_every_frame(lab, frames):
    reference = lab.check_promise(threads=(3,))
    write_lmdb(lab.path / "all.lmdb", *frames)
    write_lmdb(lab.path / "twin.lmdb", *frames, images=False)
    lab.write("sources.yaml", "train: {path: all.lmdb, index: twin.lmdb}")
    for settings in ({"data.path": "all.lmdb"}, {"data.path": "train", "sequences.catalogue": "sources.yaml"}):
        done = lab.train(threads=2, settings={"sequences.labels": None} | settings)
        assert done.bits() == reference.bits()
        assert "already finished" in lab.train(out=reference.run, settings={"sequences.labels": None} | settings).stderr
    (lab.path / "labels.h5").rename(lab.path / "moved.h5")
    assert (
        lab.command("test", reference.run, "--json", "--set", "sequences.labels=moved.h5").fold["fingerprint"]
        == reference.fold["fingerprint"]
    )

    held_out = reference.predictions
    name = held_out["ids"][0].decode().rpartition("-")[0]
    shutil.copytree(lab.path / "frames" / name, lab.path / "new" / name)
    lab.command("predict", reference.run, "new", "--output", "scores.csv")
    with (lab.path / "scores.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == [f"{name}-{number + 1}" for number in range(LENGTHS[name])]
    expected = torch.tensor(held_out["outputs"][: len(rows), 2]).sigmoid()
    assert [float(row["probability_2"]) for row in rows] == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize("kind", ["frames", "stream", "windows"])
def test_an_exported_model_scores_frames_alike(lab, frames, kind):
    videos = frames[0] if kind == "frames" else write_recordings(lab)[0]
    if kind != "frames":
        lab.config(
            RECORDINGS
            | {"sequences.truncate": 3}
            | ({"sampler": "sequential"} if kind == "stream" else {"sequences.step": -2})
        )
    done = lab.train()
    lab.command("export", done.run, "--output", "exported")
    video = videos[done.predictions["ids"][0].decode().rpartition("-")[0]]
    found = runpy.run_path(str(lab.path / "exported/load.py"))["predict"](video)[1]
    np.testing.assert_allclose(found, torch.tensor(done.predictions["outputs"][: len(video)]).sigmoid(), atol=1e-5)
    path = "frames" if kind == "frames" else RECORDINGS["data"]["path"]
    lab.command("predict", done.run, path, "--output", "predicted.h5")
    found = runpy.run_path(str(lab.path / "exported/load.py"))["predict"](lab.path / path)[1]
    np.testing.assert_allclose(found, read_h5(lab.path / "predicted.h5")["probabilities"], atol=1e-6)


def source_of(lab, **sequences):
    config = Config.model_validate(
        {"data": {"path": "frames"}, "model": "mlp", "sequences": {"labels": "labels.h5", **sequences}}
    )
    return SequenceSource(config, lab.path)


def test_one_crop_and_flip_for_a_sequence_and_the_centre_in_evaluation(lab, frames):
    source, video = source_of(lab, length=2, crop=4, flip=True, colours="bgr", pixel_mean=[1, 2, 3]), frames[0]["a-1"]
    whole = video[:2, ::-1] - np.reshape([1, 2, 3], (3, 1, 1))

    def read(request):
        return source.assemble(source.fetch(np.array(request), True, 0), source.fit(None), torch.float64)[0].tolist()

    assert read([1]) == [whole[..., 1:5, 2:6].tolist()]
    possible = [
        side[..., y : y + 4, x : x + 4].tolist()
        for side in (whole, whole[..., ::-1])
        for y in range(3)
        for x in range(5)
    ]
    assert {possible.index(crop) for crop in read([[0, 1, seed] for seed in range(300)])} == set(range(30))


def test_filters(lab, frames):
    labels = {name: rows * [1, 1, name in "bd"] for name, rows in frames[1].items()}
    write_h5(lab.path / "labels.h5", labels)
    thinned = source_of(lab, only_labels=[2], every=3).description
    assert thinned.ids.tolist() == ["b-1", "b-4", "b-7", "b-10", "b-13", "d-1", "d-4", "d-7", "d-10"]
    assert thinned.targets.values.ravel().tolist() == [*labels["b"][::3, 2], *labels["d"][::3, 2]]
    assert source_of(lab, only_labels=[2], all_columns=True).description.targets.shape == (3,)


def test_a_volume_model_with_separate_validation_videos(lab, frames):
    (lab.path / "held").mkdir()
    (lab.path / "frames/b").rename(lab.path / "held/b")
    sequences = {"labels": "labels.h5", "length": 3, "step": -2, "axes": [0, 2, 1, 3, 4], "validation": "held"}
    lab.config(
        {
            **RECORDINGS,
            "data": {"path": "frames", "normalize": "standard"},
            "split": {},
            "sequences": sequences,
            "model": part("videos:volume_model"),
        }
    )
    assert lab.sweep().predictions["ids"].tolist() == [f"b-{number}".encode() for number in range(1, 15)]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("missing frame", "b lacks frame 3"),
        ("broken frame", "Cannot read the frame"),
        ("short labels", '"d" has 11 frames, but 10 rows of labels'),
        ("no labels", "has no labels for d"),
        ("long window", "A window spans 8 frames, and these videos have fewer: c-2-x (7)"),
        ("streaming in rounds", "Set train.batches_per_round to 1"),
    ],
)
def test_what_is_wrong_is_named_before_training(lab, frames, fault, words):
    labels = frames[1]
    if fault == "missing frame":
        (lab.path / "frames/b/frame0003.png").unlink()
    elif fault == "broken frame":
        lab.write("frames/b/frame0003.png", "not a picture")
    elif "labels" in fault:
        rows = labels.pop("d")
        write_h5(lab.path / "labels.h5", labels | ({"d": rows[1:]} if fault == "short labels" else {}))
    settings = {
        "long window": {"sequences.length": 8},
        "streaming in rounds": {"sampler": "sequential", "train.batches_per_round": 2},
    }
    assert words in lab.refusal(settings=settings.get(fault), out=None)
    assert not (lab.path / "runs").exists()


def test_a_grid_over_the_windows_replays(lab):
    write_recordings(lab)
    lab.config({**RECORDINGS, "grid": {"sequences.length": [2, 4]}})
    done = lab.sweep("--folds", 1)
    assert lab.command("replay", done.run, "--json").json["fingerprint"] == done.json["fingerprint"]
