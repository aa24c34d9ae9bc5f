"""HDF5 as other tools write it, NumPy's files, and the cache."""

import multiprocessing
import os
import sys

import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
import tables
import torch

from parallel_trainer.data.formats import cache, lazy_array
from parallel_trainer.data.formats.open import open_arrays
from parallel_trainer.support.errors import InputError, StorageError
from tests.support.lab import blobs
from tests.support.sources import load, refusal

X, Y = blobs(shape=(4, 5)).values()


def write(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, **array) if isinstance(array, dict) else file.update({name: array})
    return path


def read(path, name):
    with open_arrays(path, "data.path") as file:
        return file.read(name, "data.inputs")


def write_matlab(path, fill):
    """MATLAB stores each array transposed, after a header of 512 bytes."""
    with h5py.File(path, "w", userblock_size=512) as file:

        def save(name, array, kind="double"):
            file[name] = np.asarray(array).T
            file[name].attrs["MATLAB_class"] = np.bytes_(kind)
            return file[name]

        fill(save)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    return path


@pytest.fixture(autouse=True)
def small_tiles_and_own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(lazy_array, "_TILE_BYTES", 600)
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))


@pytest.mark.parametrize("preload", [True, False])
def test_every_container_gives_the_same_values_and_digest(tmp_path, preload):
    records = np.zeros(96, [("in", [("x", ">f4", (4, 5))]), ("y", "i1")])
    records["in"]["x"], records["y"] = X, Y
    write(tmp_path / "real.h5", **{"deep/x": X})
    write(tmp_path / "part2.h5", x=X[:40], y=Y[:40])
    write(tmp_path / "part10.h5", x={"data": X[40:], "dtype": ">f8"}, y=Y[40:])
    np.savez_compressed(tmp_path / "a.npz", x=np.asfortranarray(X), y=Y)
    (tmp_path / "npy").mkdir()
    np.save(tmp_path / "npy/x.npy", X)
    np.save(tmp_path / "npy/y.npy", Y)
    links = {"x": h5py.SoftLink("/far/x"), "far": h5py.ExternalLink("real.h5", "deep")}
    cases = [
        (write(tmp_path / "columns.h5", x={"data": X, "chunks": (96, 1, 2), "compression": "gzip"}, y=Y), {}),
        (write(tmp_path / "zstd.h5", x={"data": X, **hdf5plugin.Zstd()}, y=Y[None]), {}),
        (write(tmp_path / "links.h5", **links, y=Y), {}),
        (write(tmp_path / "records.h5", r=records), {"inputs": "r/in/x", "targets": "/r/y"}),
        (write(tmp_path / "last.h5", x=X.transpose(1, 2, 0), y=Y), {"row_axis": -1}),
        (write_matlab(tmp_path / "a.mat", lambda save: (save("x", X), save("y", Y[:, None] * 1.0))), {}),
        *((tmp_path / name, {}) for name in ("part*.h5", "a.npz", "npy")),
    ]
    sources = [load(path, preload=preload, **keys) for path, keys in cases]
    for source in sources:
        np.testing.assert_array_equal(source.inputs[0].values, X)
        assert isinstance(source.inputs[0].values, np.memmap) != preload
    assert len({source.description.digest for source in sources}) == 1


def test_enum_and_string_labels_come_back_by_name(tmp_path):
    names = np.array(["emu", "auk", "dög"])
    enum = {"data": Y, "dtype": h5py.enum_dtype({"emu": 0, "auk": 1, "dög": 2}, ">i2")}
    path = write(tmp_path / "a.h5", x=X, enum=enum, text=names[Y].astype(h5py.string_dtype()))
    for name in ("enum", "text"):
        targets = load(path, targets=name).description.targets
        assert np.array(targets.classes)[targets.values].tolist() == names[Y].tolist()


def test_matlab_is_read_the_way_matlab_shows_it(tmp_path):
    def fill(save):
        def chars(name, *words):
            return save(name, np.array([list(map(ord, word)) for word in words], np.uint16), "char")

        save("m", [[1.0, 2, 3], [4, 5, 6]])
        save("flag", np.uint8([[1, 0]]), "logical")
        chars("padded", "ox ", "emu")
        save("cell", np.array([[chars("#refs#/a", "ox").ref], [chars("#refs#/b", "emu").ref]], h5py.ref_dtype), "cell")
        save("object", np.uint32([[1, 2]]), "string").attrs["MATLAB_object_decode"] = 3

    path = write_matlab(tmp_path / "a.mat", fill)
    assert read(path, "m").tolist() == [[1, 2, 3], [4, 5, 6]]
    assert read(path, "flag").dtype == bool
    assert read(path, "padded").tolist() == read(path, "cell").tolist() == ["ox", "emu"]
    assert "only MATLAB can read" in refusal(path, inputs="object")
    assert "It has: cell, flag, m, object, padded." in refusal(path)


def test_netcdf_values_are_unpacked(tmp_path):
    with h5py.File(write(tmp_path / "a.nc", x=np.int16([100, -1, 250])), "a") as file:
        file["x"].attrs.update({"_FillValue": np.int16([-1]), "scale_factor": [0.5], "add_offset": [1.0]})
    np.testing.assert_array_equal(read(tmp_path / "a.nc", "x"), [51, np.nan, 126])


def test_ragged_rows_are_padded_and_scaled_without_their_padding(tmp_path):
    rows = [X[row, : 1 + row % 4] + 50 for row in range(96)]
    with tables.open_file(tmp_path / "a.h5", "w") as file:
        file.create_array("/", "y", Y)
        ragged = file.create_vlarray("/", "x", tables.Float32Atom(shape=(5,)))
        for row in rows:
            ragged.append(row)
    source = load(tmp_path / "a.h5", normalize="standard")
    (x, lengths), _ = source.assemble(source.fetch(np.arange(96), False, 0), source.fit(np.arange(96)), torch.float64)
    assert lengths.dtype == torch.int64 and lengths.tolist() == list(map(len, rows))
    steps, mask = np.concatenate(rows).astype(float), torch.arange(4) < lengths[:, None]
    np.testing.assert_allclose(x[mask], (steps - steps.mean(0)) / steps.std(0))
    assert not x[~mask].any()
    assert load(tmp_path / "a.h5", inputs=source.found["inputs"]).description.digest == source.description.digest


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")
def test_nothing_is_unpickled_unless_the_user_says_so(tmp_path):
    trap = Trap(tmp_path / "sprung")
    np.savez(tmp_path / "a.npz", x=np.array([trap] * 96), y=Y)
    pd.DataFrame({"x": [trap] * 96, "y": Y}).to_hdf(tmp_path / "fixed.h5", key="t")
    for name in ("a.npz", "fixed.h5"):
        assert "data.allow_pickle" in refusal(tmp_path / name)
    pd.DataFrame({"x": X[:, 0, 0], "y": Y}).to_hdf(tmp_path / "numbers.h5", key="t")
    with tables.open_file(tmp_path / "numbers.h5", "a") as file:
        file.root.t._v_attrs.note = trap
    np.testing.assert_array_equal(load(tmp_path / "numbers.h5").inputs[0].values, X[:, 0, :1])
    assert not (tmp_path / "sprung").exists()
    pd.DataFrame({"x": X[:, 0, 0], "y": np.array(["u", "v", "w"])[Y]}).to_hdf(tmp_path / "texts.h5", key="t")
    assert load(tmp_path / "texts.h5", allow_pickle=True).description.targets.classes == ("u", "v", "w")


@pytest.mark.parametrize(("plugin", "name"), [(hdf5plugin.Zstd(), "zstd"), (hdf5plugin.Blosc(), "Blosc")])
def test_a_missing_plug_in_is_named_with_its_fix(tmp_path, monkeypatch, plugin, name):
    path = write(tmp_path / "a.h5", x={"data": X, **plugin}, y=Y)
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    h5py.h5z.unregister_filter(plugin.filter_id)
    try:
        assert f"compressed with {name}, and that needs a plug-in. Install it: pip install hdf5plugin" in refusal(path)
    finally:
        hdf5plugin.register(plugin.filter_id)


def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path):
    (tmp_path / "classic.nc").write_bytes(b"CDF\x01" + bytes(28))
    (tmp_path / "old.mat").write_bytes(b"MATLAB 5.0 MAT-file" + bytes(200))
    assert "nccopy" in refusal(tmp_path / "classic.nc")
    assert "may be cut off" in refusal(tmp_path / "old.mat")
    assert 'no array "x". It has: set/images, y.' in refusal(write(tmp_path / "a.h5", **{"set/images": X, "y": Y}))
    assert "a link to /x in gone.h5" in refusal(write(tmp_path / "b.h5", x=h5py.ExternalLink("gone.h5", "/x"), y=Y))
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[:] = h5py.VirtualSource("gone.h5", "x", X.shape)
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert "gone.h5, which is not there" in refusal(tmp_path / "virtual.h5")


def packed(path, x=X):
    return write(path, x={"data": x, "compression": "gzip"}, y=Y)


def test_the_cache_is_built_once_and_again_when_stale_or_damaged(tmp_path, capfd):
    def built(x):
        np.testing.assert_array_equal(load(path, preload=False).inputs[0].values, x)
        return "Caching" in capfd.readouterr().err

    path = packed(tmp_path / "a.h5")
    assert [built(X), built(X)] == [True, False]
    before = path.stat()
    os.utime(packed(path, -X), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [built(-X), built(-X)] == [True, False]
    (entry,) = (tmp_path / "cache").glob("*.npy")
    os.truncate(entry, 1000)
    assert built(-X)


def test_the_cache_is_for_large_arrays_and_can_be_moved_or_turned_off(tmp_path, monkeypatch):
    path = packed(tmp_path / "a.h5")
    assert not isinstance(load(path).inputs[0].values, np.memmap)
    monkeypatch.setattr(cache, "PRELOAD_BYTES", 1000)
    np.testing.assert_array_equal(load(path, cache=False).inputs[0].values, X)
    assert load(path, cache="elsewhere").inputs[0].values.filename.parent == tmp_path / "elsewhere"
    assert not (tmp_path / "cache").exists()
    with pytest.raises(StorageError, match=r"Set data\.cache"):
        load(path, cache="a.h5/below a file")


def test_a_build_that_fails_leaves_no_entry(tmp_path):
    path = write(tmp_path / "a.h5", x={"data": X, "compression": "gzip", "chunks": (8, 4, 5)}, y=Y)
    with h5py.File(path, "a") as file:
        file["x"].id.write_direct_chunk((88, 0, 0), b"not gzip")
    with pytest.raises(InputError, match="cut off or damaged"):
        load(path, preload=False)
    assert {entry.suffix for entry in (tmp_path / "cache").iterdir()} <= {".lock"}


def test_concurrent_runs_build_the_cache_once(tmp_path, capfd):
    def run():
        start.wait()
        sys.exit(not np.array_equal(load(path, preload=False).inputs[0].values, X))

    path, fork = packed(tmp_path / "a.h5"), multiprocessing.get_context("fork")
    start = fork.Barrier(4)
    runs = [fork.Process(target=run) for _ in range(4)]
    for each in runs:
        each.start()
    for each in runs:
        each.join()
    assert [each.exitcode for each in runs] == [0] * 4
    assert capfd.readouterr().err.count("Caching") == 1


@pytest.mark.parametrize("opening", ["self.file", "h5py.File(PATH)"])
def test_a_dataset_may_open_the_file_that_holds_its_groups(tmp_path, opening):
    path = write(tmp_path / "a.h5", x=X, y=Y, who=np.arange(96) // 8)
    (tmp_path / "rows.py").write_text(
        f"import h5py\nPATH = {str(path)!r}\n"
        "class Rows:\n"
        f"    def __init__(self): self.file = {'h5py.File(PATH)' if opening == 'self.file' else None}\n"
        "    def __len__(self): return 96\n"
        f"    def __getitem__(self, row): return {opening}['x'][row], 0\n"
    )
    assert load(path, dataset="rows.py:Rows", groups="who").description.groups[-1] == 11
