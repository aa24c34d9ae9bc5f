"""Images in class folders and in tables."""

import csv
import os

import numpy as np
import pytest
from PIL import Image

from tests.support.sources import load, refusal

PIXELS = np.random.default_rng(0).integers(256, size=(24, 6, 8, 3), dtype=np.uint8)


@pytest.fixture
def pets(tmp_path):
    for row, pixels in enumerate(PIXELS):
        folder = tmp_path / "pets" / ("cat" if row < 12 else "dog")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{row:02}.png")
    return tmp_path / "pets"


def test_class_folders_come_in_one_order_without_stray_files(pets, monkeypatch):
    for name in ("cat/notes.txt", "cat/._00.png", "dog/Thumbs.db", ".DS_Store"):
        (pets / name).write_text("stray")
    walk = os.walk
    monkeypatch.setattr(os, "walk", lambda *a, **k: ((p, d, sorted(f, reverse=True)) for p, d, f in walk(*a, **k)))
    source = load(pets)
    np.testing.assert_array_equal(source.inputs[0].values, PIXELS.transpose(0, 3, 1, 2))
    assert source.description.targets.classes == ("cat", "dog")
    assert source.description.ids[12] == "dog/12.png"
    assert source.warnings == [f"{pets}: left out 1 file that no class has as an image: cat/notes.txt."]


def test_a_table_a_folder_and_an_array_of_the_same_images_have_one_digest(pets):
    labels = np.array(["cat"] * 12 + ["dog"] * 12)
    lines = "".join(f"{label}\\{row:02}.png,{label},{row}\n" for row, label in enumerate(labels))
    (pets.parent / "t.csv").write_text(f"photo,y,age\n{lines}")
    np.savez(pets.parent / "a.npz", x=PIXELS, y=labels)
    listed = {"images": {"folder": "pets"}, "channels": "last"}
    sources = [
        load(pets, channels="last", preload=False, cache="cache"),
        load(pets.parent / "t.csv", inputs="photo", **listed),
        load(pets.parent / "a.npz"),
    ]
    assert len({source.description.digest for source in sources}) == 1
    assert load(pets.parent / "t.csv", **listed).description.input_shapes == ((6, 8, 3), (1,))
    assert 'line 2: column "photo" names' in refusal(pets.parent / "t.csv")


def test_sizes_modes_and_rotation_are_evened_out(pets):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(PIXELS[0])).save(pets / "cat/00.png", exif=exif)
    Image.new("L", (50, 20), 70).save(pets / "cat/01.png")
    Image.new("RGBA", (8, 6), (9, 9, 9, 0)).save(pets / "cat/02.png")
    Image.fromarray(np.full((6, 8), 257 * 40, np.uint16)).save(pets / "cat/03.png")
    Image.new("RGB", (8, 6), (10, 10, 10)).quantize().save(pets / "cat/04.png")
    images = load(pets, channels="last").inputs[0].values
    np.testing.assert_array_equal(images[0], PIXELS[0])
    assert [np.unique(image).tolist() for image in images[1:5]] == [[70], [255], [40], [10]]
    padded = load(pets, images={"size": 10, "mode": "gray", "fit": "pad"}).inputs[0].values[1, 0]
    assert padded[:, 0].tolist() == [0] * 3 + [70] * 4 + [0] * 3


@pytest.mark.parametrize("kept", [0, 80])
def test_a_broken_image_is_named_before_training(lab, pets, kept):
    os.truncate(pets / "dog/17.png", kept)
    assert "dog/17.png is broken" in lab.refusal(out="out", settings={"data.path": "pets"})
    assert not (lab.path / "out").exists()


def test_folders_of_a_split_are_not_taken_for_classes(pets):
    (pets / "cat").rename(pets / "train")
    (pets / "dog").rename(pets / "test")
    assert "not classes" in refusal(pets)


def test_images_keep_the_promise_and_new_ones_are_predicted_by_name(lab, pets):
    lab.config({"data": {"path": "pets", "normalize": "standard"}, "model": "cnn", "train.epochs": 4})
    run = lab.check_promise(threads=(3,)).run
    (lab.path / "new").mkdir()
    Image.new("L", (30, 30)).save(lab.path / "new/stranger.JPG")
    lab.command("predict", run, "new", "--output", "out.csv")
    (line,) = csv.DictReader((lab.path / "out.csv").open())
    assert line["file"] == "stranger.JPG" and line["prediction"] in ("cat", "dog")
