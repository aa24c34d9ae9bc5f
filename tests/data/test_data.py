"""Files and labels as people keep them."""

import json
import threading

import h5py
import numpy as np
import pytest

from parallel_trainer.data.array_source import ArraySource
from parallel_trainer.runtime.preprocessing import fit_scaling, infer_channels
from tests.support.lab import blobs, part, read_h5
from tests.support.rehearsals import rehearsing

X, Y = blobs().values()


def write_h5(path, x=X, y=Y, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("set/x", data=x, **options)
        file["y"] = y


def test_how_an_array_is_stored_changes_neither_the_result_nor_the_experiment(lab):
    lab.config({"data.normalize": "standard"})
    first = lab.train(out=None)
    for options in ({}, {"compression": "gzip"}, {"compression": "lzf"}, {"dtype": ">f4"}, {"dtype": "f8"}):
        write_h5(lab.path / "data.h5", y=Y.astype(">i2"), **options)
        for preload in (True, False):
            settings = {"data.path": "data.h5", "data.inputs": "set/x", "data.preload": preload, "data.cache": "c"}
            done = lab.train("--fresh", out=None, settings=settings)
            assert done.run.name.startswith(first.run.name)
            assert done.bits() == first.bits(), options


def test_a_slow_source_is_read_on_the_prefetch_thread(lab):
    def spy():
        fetch = ArraySource.fetch

        def recording(source, rows, training, seed):
            with (lab.path / "threads.txt").open("a") as file:
                file.write(f"{threading.current_thread().name}\n" * (training and not rehearsing.is_set()))
            return fetch(source, rows, training, seed)

        ArraySource.fetch = recording

    write_h5(lab.path / "data.h5")
    lab.train(threads=2, hook=spy, settings={"data": {"path": "data.h5", "inputs": "set/x", "preload": False}})
    assert (lab.path / "threads.txt").read_text().split() == ["prefetch_0"] * 32  # each shard once


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (Y + 1, [1, 2, 3]),
        (Y * 2 - 1, [-1, 1, 3]),
        (Y.astype(float)[:, None], [0, 1, 2]),
        (np.array(["cat", "dög", "emu"])[Y], ["cat", "dög", "emu"]),
        (np.array([b"a", b"b", b"c"])[Y], ["a", "b", "c"]),
    ],
)
def test_labels_of_any_kind_train_alike(lab, labels, classes):
    reference = lab.train()
    lab.data(x=X, y=labels)
    done = lab.train()
    assert done.fold["fingerprint"] == reference.fold["fingerprint"]
    assert json.loads((done.folder / "preprocessing.json").read_text())["classes"] == classes


@pytest.mark.parametrize(
    ("targets", "loss"),
    [
        (Y, "cross_entropy"),
        (Y == 0, "cross_entropy"),
        (np.eye(3)[Y], "cross_entropy"),
        (X > 0, "binary_cross_entropy"),
        (X[:, 0], "mse"),
        (np.arange(96) * 3, "mse"),
    ],
)
def test_the_loss_is_inferred_and_printed(lab, targets, loss):
    lab.data(x=X, y=targets)
    assert f"loss {loss};" in lab.train().stderr


def test_one_output_serves_two_classes(lab):
    lab.data(x=X, y=np.where(Y == 0, "no", "yes"))
    done = lab.train(settings={"loss": "binary_cross_entropy"})
    outputs, targets = done.predictions["outputs"], done.predictions["targets"]
    assert outputs.shape == (32, 1)
    assert done.fold["metrics"]["accuracy"] == np.mean((outputs[:, 0] > 0) == targets)


def test_several_inputs_become_arguments_and_integers_stay_integers(lab):
    lab.data(x=X, lengths=(Y + 1).astype(np.int16), y=Y)
    lab.write(
        "net.py",
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, info):\n"
        "        assert (info.input_shapes, info.classes, info.fold) == (((6,), ()), (0, 1, 2), 2)\n"
        "        super().__init__(info.input_shape[0], info.outputs)\n"
        "    def forward(self, x, lengths):\n"
        "        return super().forward(x) + 100 * torch.eye(3)[lengths - 1]\n",
    )
    done = lab.train(
        "--fold", 2, settings={"data.inputs": ["x", "lengths"], "data.normalize": "standard", "model": "net.py:Net"}
    )
    assert done.fold["metrics"]["accuracy"] == 1


def with_value(array, row, value):
    array = array.astype(float)
    array[row] = value
    return array


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"y": Y[:90]}, "row 90 is the first without a partner"),
        ({"x": with_value(X, 17, np.nan)}, '"x" has NaN or infinity, first in row 17'),
        ({"y": with_value(Y, 40, np.inf)}, '"y" has NaN or infinity, first in row 40'),
        ({"x": X.astype(str)}, "holds text"),
        ({"x": X.astype(object)}, "Save it as plain numbers"),
        ({"x": X.astype(complex)}, "real numbers"),
        ({"x": X[:0]}, "holds no rows"),
        ({"y": Y * 0}, "two or more different classes"),
    ],
)
def test_bad_arrays_are_refused(lab, arrays, words):
    lab.data(**{"x": X, "y": Y, **arrays})
    assert words in lab.refusal()


@pytest.mark.parametrize(
    ("name", "words"), [("data.npz", "cut off"), ("data.h5", "cut off"), ("picture.bmp", "neither HDF5")]
)
def test_a_cut_off_or_foreign_file_is_refused(lab, name, words):
    write_h5(lab.path / "data.h5")
    (lab.path / "picture.bmp").write_bytes(b"BM" + bytes(range(256)))
    (lab.path / "bad").write_bytes((lab.path / name).read_bytes()[:1000])
    assert words in lab.refusal(settings={"data.path": "bad"})


def test_five_jobs_read_one_read_only_file_into_one_folder(lab):
    write_h5(lab.path / "data.h5")
    (lab.path / "data.h5").chmod(0o444)
    lab.config({"data": {"path": "data.h5", "inputs": "set/x"}, "split.folds": 5})
    jobs = [lab.start(*lab.arguments("train", "--fold", fold, out=None)) for fold in range(1, 6)]
    (run,) = {job.wait().run for job in jobs}
    assert read_h5(run / "trial-1/out-of-fold.h5")["rows"].tolist() == list(range(96))


def test_held_out_rows_times_a_million_change_neither_normalisation_nor_weights(lab):
    lab.config({"data.normalize": "standard", "model": part("models:normed")})
    before, x = lab.train(), X.copy()
    x[before.predictions["rows"]] *= 1e6
    lab.data(x=x, y=Y)
    after = lab.train()
    for name in ("weights.safetensors", "preprocessing.json"):
        assert (before.folder / name).read_bytes() == (after.folder / name).read_bytes()
    assert before.fold["fingerprint"] != after.fold["fingerprint"]


@pytest.mark.parametrize(
    ("shape", "channels", "axes"),
    [
        ((5,), "first", 0),
        ((3, 8, 8), "first", (0, 2, 3)),
        ((8, 8, 3), "last", (0, 1, 2)),
        ((8, 8), "none", (0, 1, 2)),
        ((20, 6), "last", (0, 1)),
    ],
)
def test_normalisation_is_per_column_or_per_channel(shape, channels, axes):
    array, rows = np.random.default_rng(0).integers(256, size=(50, *shape), dtype=np.uint8), np.arange(0, 50, 2)
    assert infer_channels(shape) == channels
    scaling = fit_scaling(array, rows, channels)
    np.testing.assert_allclose(scaling.mean, array[rows].mean(axes, keepdims=True)[0])
    np.testing.assert_allclose(scaling.std, array[rows].std(axes, keepdims=True)[0])


def test_a_constant_column_is_centred_and_not_blown_up():
    scaling = fit_scaling(np.full((1000, 2), [0.1, 0]), np.arange(1000), "first")
    assert scaling.std.tolist() == [1, 1]


def test_a_dataset_is_stratified_by_its_items_or_grouped_by_a_table(lab):
    lab.config({"data": {"dataset": part("pipelines:Points")}})
    assert np.bincount(lab.train(settings={"split.folds": 4}).predictions["targets"]).tolist() == [8, 8, 8]
    lab.data(y=Y, subject=np.arange(96) // 8)
    rows = lab.train(settings={"data.path": "data.npz", "data.groups": "subject"}).predictions["rows"]
    assert set(np.bincount(rows // 8)) == {0, 8}
