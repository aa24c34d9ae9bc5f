"""Small recordings and videos, written as people keep them."""

import h5py
import lmdb
import numpy as np
from PIL import Image

LENGTHS = {"a-1": 9, "b": 14, "c-2-x": 7, "d": 11, "e": 8, "f": 12}


def made(shape):
    generator = np.random.default_rng(0)
    frames = {name: generator.integers(256, size=(n, *shape), dtype=np.uint8) for name, n in LENGTHS.items()}
    return frames, {name: (generator.random((n, 3)) < 0.4).astype(np.uint8) for name, n in LENGTHS.items()}


def write_h5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_recordings(lab):
    frames, labels = made((2,))
    frames = {name: array / 128 - 1 for name, array in frames.items()}
    write_h5(lab.path / "recordings.h5", frames)
    write_h5(lab.path / "labels.h5", labels)
    return frames, labels


def write_frames(root, frames):
    for name, images in frames.items():
        (root / name).mkdir(parents=True)
        for number, image in enumerate(images, 1):
            Image.fromarray(image.transpose(1, 2, 0)).save(root / name / f"frame{number:04d}.png")


def field(number, value):
    """Protobuf's wire format, written out, so that the reader's schema is checked against the format itself."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    return (
        varint(number << 3) + varint(value)
        if isinstance(value, int)
        else varint(number << 3 | 2) + varint(len(value)) + value
    )


def write_lmdb(path, frames, labels, images=True):
    with lmdb.open(str(path), map_size=2**30) as database, database.begin(write=True) as transaction:
        for name in frames:
            for number, (image, row) in enumerate(zip(frames[name], labels[name], strict=True), 1):
                picture = b"".join(field(at, size) for at, size in enumerate(image.shape, 1))
                picture += field(4, image[::-1].tobytes()) * images
                frame = field(1, name.encode()) + field(2, number) + field(3, picture)
                tags = b"".join(field(2, field(1, b"label") + field(2, int(id_))) for id_ in np.flatnonzero(row))
                transaction.put(f"{name}-{number}".encode(), field(1, frame) + tags)
