"""Images, in class folders or listed in a table, as one array. Their order is the same on every file system."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import PIL
from PIL import ExifTags, Image, ImageOps

from parallel_trainer.config.data import Images, TableFormat
from parallel_trainer.data.formats.lazy_array import LazyArray
from parallel_trainer.runtime.table import Column, Table
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.machine import usable_cpus
from parallel_trainer.support.text import counted, listing

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
FILE_COLUMN = "file"

_LONGEST_SIDE = 224  # of the default size
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B")
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev"}
_CLUTTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini", "@eaDir")
_BLOCK = 256  # images


def folder_table(folder: Path) -> Table:
    """List a folder's images: `x` is the image, `y` the name of its class folder, and `file` its path."""
    paths: list[Path] = []
    strays: list[Path] = []
    for parent, folders, files in os.walk(folder, followlinks=True, onerror=_refuse_folder):
        folders[:] = [name for name in folders if _is_visible(name)]
        for name in filter(_is_visible, files):
            path = Path(parent, name).relative_to(folder)
            (paths if name.lower().endswith(SUFFIXES) else strays).append(path)
    if in_classes := [path for path in paths if len(path.parts) > 1]:
        paths, strays = in_classes, strays + [path for path in paths if len(path.parts) == 1]
    if not paths:
        raise InputError(f"{folder} holds neither images nor .npy files. Name a data file, or a folder of images.")
    paths.sort(key=lambda path: [_composed(part) for part in path.parts])
    names = np.array([path.as_posix() for path in paths], dtype=object)
    columns = {"x": names, FILE_COLUMN: np.array(list(map(_composed, names)), dtype=object)}
    if in_classes:
        columns["y"] = np.array([_composed(path.parts[0]) for path in paths], dtype=object)
        if {name.lower() for name in columns["y"]} <= _SPLITS:
            raise InputError(
                f"{folder} holds the folders {listing(sorted(set(columns['y'])))}, which are not classes. "
                "Set data.path to the training folder, and split.test to the test folder."
            )
    table = Table(columns, [(folder, len(paths))], TableFormat())
    table.verbatim, table.non_input_columns = True, {FILE_COLUMN, "y"}
    if strays:
        left = listing(sorted(path.as_posix() for path in strays), limit=3)
        table.remarks.append(f"{folder}: left out {counted(strays, 'file')} that no class has as an image: {left}.")
    return table


def lists_images(column: Column) -> bool:
    if column.kind != "text":
        return False
    sample = column.cells[~column.missing][:100]
    return 2 * sum(cell.lower().endswith(SUFFIXES) for cell in sample) > len(sample)


def image_paths(column: Column, options: Images) -> list[Path]:
    """Return each row's file. Paths start at data.images.folder, or else beside the table."""
    table = column.table
    starts = [path if path.is_dir() else path.parent for path, rows in table.files for _ in range(rows)]
    paths = []
    for row, (start, cell) in enumerate(zip(starts, column.cells, strict=True)):
        path = start / cell if table.verbatim else start / (options.folder or "") / cell.replace("\\", "/")
        if not path.is_file():
            raise InputError(
                f'{table.place(row)}: column "{column.name}" names {path}, which is not a file. '
                "Correct the row, or set data.images.folder to where the paths start.",
                "data.images",
            )
        paths.append(path)
    return paths


def resolve_images(paths: list[Path], options: Images) -> Images:
    """Fill in the commonest size, cut down to a longest side of 224, and the plainest mode that loses nothing."""
    if options.size and options.mode:
        return options
    sizes: Counter[tuple[int, int]] = Counter()
    modes = set()
    for path in paths:
        with _opened(path) as image:
            turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            sizes[image.size if turned else (image.height, image.width)] += 1
            modes.add(image.mode)
    commonest = sizes.most_common(1)[0][0]
    size = [max(1, round(side * min(1, _LONGEST_SIDE / max(commonest)))) for side in commonest]
    mode = "float" if modes <= {*_DEEP_MODES} else "gray" if modes <= {"1", "L", "LA", *_DEEP_MODES} else "rgb"
    return options.model_copy(update={"size": options.size or size, "mode": options.mode or mode})


def lazy_images(paths: list[Path], options: Images) -> LazyArray:
    """Return the images as rows of channels × height × width. `options` must be resolved."""
    assert options.size is not None
    height, width = options.size

    def fill(out: np.ndarray) -> Iterator[int]:
        with ThreadPoolExecutor(min(16, usable_cpus())) as threads:
            for start in range(0, len(paths), _BLOCK):
                block = out[start : start + _BLOCK]
                decoded = threads.map(
                    lambda path: _decode(path, (width, height), options), paths[start : start + _BLOCK]
                )
                for row, pixels in enumerate(decoded):
                    block[row] = pixels
                yield block.size

    return LazyArray(
        (len(paths), 3 if options.mode == "rgb" else 1, height, width),
        np.dtype(np.float32 if options.mode == "float" else np.uint8),
        fill,
        f"{options.size} {options.mode} {options.fit}, Pillow {PIL.__version__}",
        paths,
    )


def _decode(path: Path, size: tuple[int, int], options: Images) -> np.ndarray:
    with _opened(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode in _DEEP_MODES:
            values = np.asarray(image, dtype=np.float32)
            if options.mode != "float":
                values = (values / 257).round().clip(0, 255).astype(np.uint8)
            image = Image.fromarray(values)
        elif image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert({"rgb": "RGB", "gray": "L"}.get(options.mode or "", "F"))
        if image.size != size:
            fit = {"crop": ImageOps.fit, "pad": ImageOps.pad}.get(options.fit, Image.Image.resize)
            image = fit(image, size, Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"The image {path} is broken: {error}. Replace or remove it.") from None


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _CLUTTER


def _composed(name: str) -> str:
    """Spell a name alike on every system: macOS stores é as two characters."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"Cannot list {error.filename}: {error.strerror}. Correct its permissions, or move it away.")
