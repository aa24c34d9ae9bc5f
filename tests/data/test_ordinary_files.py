"""Names that look like numbers, headers of several rows, other programs' files, and what is said of close calls."""

import runpy

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import torch

from parallel_trainer.config.loading import check_config, read_config
from parallel_trainer.experiment.experiment import prepare
from parallel_trainer.runtime.cells import number
from parallel_trainer.support.decoding import decode
from parallel_trainer.support.errors import InputError
from tests.support.lab import blobs, read_h5
from tests.support.sources import load, refusal

X, Y = blobs(24).values()


def table(folder, **columns):
    """Write t.csv, with a column `a` of distinct numbers, two classes in `y`, and these cells in turn."""
    cells = {name: np.resize(np.array(values, object), len(X)) for name, values in columns.items()}
    pd.DataFrame({"a": X[:, 0], "y": Y % 2} | cells).to_csv(folder / "t.csv", index=False)
    return folder / "t.csv"


def said(lab, **data):
    """Return the warnings and notes that training would begin with."""
    lab.config({"data": {"path": "t.csv", **data}, "model": "mlp"})
    warnings = []
    experiment = prepare(check_config(read_config(lab.path / "config.yaml"), {}), {}, warnings.append)
    return " ".join([*warnings, *experiment.notes(1)])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([f"12345678901234567{n:02}" for n in range(12)], None),
        (["1.1", "1.10", "2.1"], None),
        (["NA", "EU", "AS"], None),
        (["01", "02", "10"], [1, 2, 10]),  # as released, since it gives the same groups
        (["1.0", "2.0"], [1, 2]),
    ],
)
def test_groups_stay_apart(tmp_path, cells, expected):
    groups = load(table(tmp_path, patient=cells), groups="patient").description.groups
    assert groups[: len(cells)].tolist() == (expected or cells)


@pytest.mark.parametrize(
    ("cells", "keys", "classes"),
    [
        (["01", "02", "10"], {}, ("01", "02", "10")),
        (["01", "02"], {"classes": [1, 2]}, (1, 2)),
        (["12345678901234567001", "12345678901234567002"], {}, ("12345678901234567001", "12345678901234567002")),
        (["+1", "-1"], {}, (-1, 1)),
        ([-100, 0, 100], {}, (-100, 0, 100)),
        ([-100, 0], {}, (-100, 0)),
        ([-100, 0, 1], {}, (0, 1)),
        ([-100, 0, 1], {"classes": [-100, 0, 1]}, (-100, 0, 1)),
        (["NA", "EU"], {"classes": ["EU", "NA"]}, ("EU", "NA")),
    ],
)
def test_labels_come_back_as_they_were_typed(tmp_path, cells, keys, classes):
    targets = load(table(tmp_path, y=cells), **keys).description.targets
    assert targets.classes == classes
    assert set(targets.values) - {-100} == set(range(len(classes)))


def test_a_long_code_with_missing_values_never_becomes_a_float(tmp_path):
    codes = pd.array([2**60 + 1, 2**60 + 2, None] * 8, "Int64")
    pd.DataFrame({"code": codes, "y": Y}).to_parquet(tmp_path / "t.parquet")
    categories = load(tmp_path / "t.parquet", categorical=["code"]).inputs[0].categories
    assert categories == {"code": ["", str(2**60 + 1), str(2**60 + 2)]}


def test_lakhs_are_a_way_of_grouping_digits():
    assert [number(cell, ".") for cell in ("1,20,000", "12,34,56,789.5", "1,20,00")] == [120_000, 123_456_789.5, None]


@pytest.mark.parametrize(
    ("columns", "data", "words", "fix"),
    [
        ({"p": ["P0", "p0", "P1", "P2"]}, {"groups": "p"}, '"P0" and "p0", stay on one side', None),
        ({"p": ["7", "07", "8", "9"]}, {"groups": "p"}, '"7" and "07", stay on one side', None),
        ({"c": ["St", "St."]}, {}, 'both "St" and "St."', None),
        ({"y": [0, 1, -100]}, {}, "-100 leaves 8 rows out", {"classes": [-100, 0, 1]}),
        ({"home": ["02134", "10001"]}, {}, '"home" looks like codes', {"categorical": ["home"]}),
        ({"zip": [90210, 10001]}, {}, '"zip" looks like codes', {"input_types": {"zip": "float"}}),
        ({"c": ["NA", "DE", ""]}, {}, '"NA" in column "c"', {"categorical": {"c": ["", "DE", "NA"]}}),
        (
            {"a": X[:12, 0], "b": X[:12, 1], "c": X[:12, 2], "p": range(12)},
            {"exclude": ["p"]},
            "very inputs",
            {"groups": "p"},
        ),
    ],
)
def test_a_close_call_is_named_until_it_is_settled(lab, columns, data, words, fix):
    table(lab.path, **columns)
    assert words in said(lab, **data)
    assert fix is None or said(lab, **fix) == ""


def test_rows_that_repeat_by_chance_are_no_leak(lab):
    table(lab.path, a=[0, 1, 2], sex=["f", "m"])
    assert said(lab) == ""


def test_many_whole_numbers_may_be_scores(tmp_path):
    pd.DataFrame({"a": range(202), "y": np.arange(202) % 101}).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match=r"Set data\.task to classification or to regression"):
        load(tmp_path / "t.csv")
    assert load(tmp_path / "t.csv", task="classification").warnings == []


def test_init_passes_over_no_likely_groups_in_silence(lab):
    table(lab.path, patient_id=[*"ABCDEFG", ""])
    assert 'line 9: column "patient_id" has an empty cell' in lab.command("init", "t.csv", status=2).stderr
    table(lab.path, subject=[*"ABC"], household_id=range(12), zip=["02134", "00501", "10001"])
    assert 'Rows with the same "subject" stay' in lab.command("init", "t.csv").stderr  # which holds whole households
    assert "categorical: [zip]" in (lab.path / "t.yaml").read_text()
    table(lab.path, device_id=range(8), household_id=range(12))
    assert '"device_id", "household_id" each repeat' in lab.command("init", "t.csv", status=2).stderr
    for name in ("household_id", "null"):
        lab.command("init", "t.csv", "--set", f"data.groups={name}", "--output", f"{name}.yaml")
        assert f"groups: {name}" in (lab.path / f"{name}.yaml").read_text()


def test_utf_8_is_never_taken_for_windows_1252():
    text = "patient,day,dose,wait,city,outcome\n" + "P1,2024-01-03,1.5,0 days 01:30:00,Köln,yes\n" * 2
    text += "P4,2024-03-28,\u22120.75,2 days 03:00:00,New York,no\nP5,2024-04-02,3,0 days 12:00:00,Paris,no\n"
    assert str(decode(text.encode())) == text


def test_an_encoding_that_is_not_unicode_is_said_and_a_bad_byte_is_placed(tmp_path):
    text = table(tmp_path, city=["Köln", "Genève"]).read_text()
    (tmp_path / "t.csv").write_bytes(text.encode("cp1252"))
    assert "read as Windows-1252" in load(tmp_path / "t.csv").warnings[0]
    assert load(tmp_path / "t.csv", table={"encoding": "cp1252"}).warnings == []
    (tmp_path / "t.csv").write_bytes(text.encode().replace("è".encode(), b"\xe8", 1))
    assert "line 3 is not utf-8" in refusal(tmp_path / "t.csv", table={"encoding": "utf-8"})


def test_columns_of_several_levels_get_joined_names(tmp_path):
    frame = pd.DataFrame(
        X[:, :4].astype(float), columns=pd.MultiIndex.from_product([["me"], ["nose", "tail"], ["x", "y"]])
    )
    frame.to_csv(tmp_path / "t.csv")
    frame.rename_axis("frame").to_csv(tmp_path / "named.csv")
    frame.to_excel(tmp_path / "t.xlsx")
    frame.to_hdf(tmp_path / "t.h5", key="pose", format="table")
    for name in ("t.csv", "named.csv", "t.xlsx", "t.h5"):
        source = load(tmp_path / name, targets="('me', 'tail', 'y')", inputs=["me nose x", "me nose y", "me tail x"])
        np.testing.assert_allclose(np.c_[source.inputs[0].values, source.description.targets.values], X[:, :4])


def test_a_cell_that_is_merged_downwards_holds_for_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Visits"], ["patient", "a", "y"], *([None if n % 2 else f"P{n}", n, n % 2] for n in range(4))]:
        book.active.append(row)
    for cells in ("A1:C1", "A3:A4", "A5:A6"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "t.xlsx")
    assert load(tmp_path / "t.xlsx", groups="patient").description.groups.tolist() == ["P0", "P0", "P2", "P2"]


@pytest.mark.parametrize(
    ("text", "targets"),
    [
        ("# made on Monday\n# a b y\n1.5 2 0\n2.5 7 1\n", "y"),
        ("# made on a Monday\n1.5 2 0\n2.5 7 1\n", 3),
        ("#,b,y\n1.5,2,0\n2.5,7,1\n", "y"),
        (
            "% A, B\n@relation t\n@attribute a real\n@attribute b real\n@attribute y {0,1}\n@data\n1.5,2,0\n2.5,7,1\n",
            "y",
        ),
    ],
)
def test_comments_and_the_headers_among_them(tmp_path, text, targets):
    (tmp_path / "t.txt").write_text(text)
    assert load(tmp_path / "t.txt", targets=targets).inputs[0].values.tolist() == [[1.5, 2], [2.5, 7]]


def test_a_row_of_data_may_begin_with_a_hash(tmp_path):
    (tmp_path / "t.csv").write_text("colour,y\n#ff0000,0\n# 2,1\nred,1\n")
    assert load(tmp_path / "t.csv").description.rows == 3


def test_matlab_and_pytorch_files_give_their_arrays(tmp_path):
    np.savez(tmp_path / "d.npz", x=X, y=Y)
    scipy.io.savemat(tmp_path / "d.mat", {"x": X, "y": Y})
    scipy.io.savemat(tmp_path / "struct.mat", {"s": {"x": scipy.sparse.csc_array(X.astype(float)), "y": Y[:, None]}})
    torch.save({"x": torch.tensor(X, requires_grad=True), "y": Y.tolist()}, tmp_path / "d.pt")
    torch.save((torch.tensor(X), torch.tensor(Y)), tmp_path / "pair.pt", _use_new_zipfile_serialization=False)
    sources = [load(tmp_path / name) for name in ("d.npz", "d.mat", "d.pt", "pair.pt")]
    sources.append(load(tmp_path / "struct.mat", inputs="s/x", targets="s/y"))
    assert len({source.description.digest for source in sources}) == 1
    scipy.io.savemat(tmp_path / "d.mat", {"x": X, "y": np.array(["no", "maybe", "yes"], object)[Y]})
    assert load(tmp_path / "d.mat").description.targets.classes == ("maybe", "no", "yes")
    torch.save(torch.utils.data.TensorDataset(torch.tensor(X)), tmp_path / "d.pt")
    assert "holds other objects than tensors" in refusal(tmp_path / "d.pt")


def test_new_rows_are_read_as_the_training_rows_were_and_far_values_are_named(lab):
    lab.write("t.tsv", "a\t2020\ty\n" + "".join(f"{n},5\t1.{n + 100}\t{n % 2}\n" for n in range(24)))
    run = lab.train(settings={"data": {"path": "t.tsv", "normalize": "standard"}}).run
    lab.command("export", run, "--output", "exported")
    exported, found = runpy.run_path(str(lab.path / "exported/load.py"))["predict"], []
    for text in ("a\t2020\n5\t1.110\n", "a\t2020\n5\t1110\n", "a,2020\n5.0,1110\n"):
        lab.write("new.txt", text)
        assert "far outside" not in lab.command("predict", run, "new.txt", "--output", "out.h5").stderr
        found += [read_h5(lab.path / "out.h5")["probabilities"], exported(lab.path / "new.txt")[1]]
    np.testing.assert_allclose(found, [found[2]] * 6, atol=1e-6)
    lab.write("new.txt", "a,2020\n-999,1110\n")
    assert '"a" has values from -999' in lab.command("predict", run, "new.txt", "--output", "out.h5").stderr
    with pytest.warns(UserWarning, match="far outside"):
        exported({"a": [-999], "2020": [1110]})


@pytest.mark.parametrize(
    ("name", "figure", "words"),
    [("", "sum", "the sums"), ("", "mean", "the means"), ("Mean (n=24)", "mean", "a summary")],
)
def test_a_closing_summary_is_refused_whatever_its_name(tmp_path, name, figure, words):
    frame = pd.DataFrame({"id": [f"s{n}" for n in range(len(X))], "a": X[:, 0].round(3), "y": X[:, 1].round(3)})
    last = f"\n{name},{frame.a.agg(figure):.3f},{frame.y.agg(figure):.3f}\n"
    (tmp_path / "t.csv").write_text(frame.to_csv(index=False) + last)
    assert "line 27" in (message := refusal(tmp_path / "t.csv")) and words in message


def test_a_row_that_may_be_commented_out_is_named(lab):
    table(lab.path).write_text("id,a,y\n" + "".join(f"{'#' * (n == 9)}s{n},{n * n},{n % 2}\n" for n in range(24)))
    assert 'though it begins with "#" (line 11)' in said(lab, targets="y", id="id")


def test_long_codes_in_json_lines_stay_apart_beside_a_gap(lab):
    codes = [2**53, 2**53 + 1, "null"] * 8
    lab.write("t.jsonl", "".join(f'{{"code": {code}, "name": "0{n % 2}"}}\n' for n, code in enumerate(codes)))
    code, name = lab.command("inspect", "t.jsonl", "--json").json["entries"]
    assert (code["classes"], name["classes"]) == ({str(2**53): 8, str(2**53 + 1): 8}, {"00": 12, "01": 12})


def test_categories_with_a_decimal_comma_are_found_again_with_a_point(lab):
    text = "dose;y\n" + "".join(f"{['0,5', '1,5', '2,0'][n % 3]};{n % 2}\n" for n in range(24))
    lab.write("t.csv", text)
    lab.write("points.csv", text.replace(",", ".").replace(";", ","))
    lab.config({"data": {"path": "t.csv", "targets": "y", "categorical": ["dose"]}})
    run = lab.train().run
    for name in ("t", "points"):
        assert "unknown" not in lab.command("predict", run, f"{name}.csv", "--output", f"{name}.out.csv").stderr
    assert (lab.path / "points.out.csv").read_text() == (lab.path / "t.out.csv").read_text()
