"""Tables as people save them: each gives the clean file's values, or a message that names the cause."""

import csv
import gzip
import io
import json
import runpy

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import OneHotEncoder

from parallel_trainer.runtime.cells import number
from tests.support.lab import blobs, part, read_h5
from tests.support.sources import load, refusal
from tests.support.tables import VISITS, visits, weighted_preprocessing

CLEAN = """\
length,mass,île,kind
39.1,3750,Biscoe,a
-0.25,,"Dream, north",b
40.125,13250,Zoë,a
36.7,3450,Biscoe,b
NA,3650,,a
38.9,3625,Biscoe,b
"""
ROWS = list(csv.reader(io.StringIO(CLEAN)))
VALUES = [[39.1, 3750, 1], [-0.25, np.nan, 2], [40.125, 13250, 3], [36.7, 3450, 1], [np.nan, 3650, 0], [38.9, 3625, 1]]


def written(rows, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **options}).writerows(rows)
    return text.getvalue()


def saved(folder, content, name="t.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def check_clean(source):
    np.testing.assert_array_equal(source.inputs[0].values, VALUES)
    assert list(source.inputs[0].categories.values()) == [["", "Biscoe", "Dream, north", "Zoë"]]
    assert source.description.targets.values.tolist() == [0, 1] * 3


GERMAN = written([[cell.replace(".", ",") for cell in row] for row in ROWS], delimiter=";")
FORMS = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "thousands by point": GERMAN.replace("13250", "13.250").replace("3750", "3.750"),
    "thousands by comma": CLEAN.replace("13250", '"13,250"'),
    "money and a true minus": CLEAN.replace("3750", "$3750").replace("-0.25", "−0.25"),
    "per cent": CLEAN.replace("36.7", "3670%"),
    "tabs": written(ROWS, delimiter="\t"),
    "bars": written(ROWS, delimiter="|"),
    "all quoted": written(ROWS, quoting=csv.QUOTE_ALL),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": written(ROWS, delimiter="\t").encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ë", "e\u0308"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "title": "Birds, as weighed\n\n" + CLEAN,
    "padded title": "Birds,,,\nExported,2024-01-01,,\n,,,\n" + CLEAN,
    "Excel's hint": "sep=;\n" + GERMAN,
    "empty rows": CLEAN.replace("b\n", "b\n\n,,,\n"),
    "stray spaces": written(ROWS, delimiter="|").replace("|", " , ").replace("Dream, north", '"Dream, north"'),
    "letter case": CLEAN.replace("kind", " KIND "),
    "question marks": CLEAN.replace("NA", "?").replace(",,", ",?,"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "comments": "# site: Lyon, France\n# a, b, c, d\n" + CLEAN.replace("NA,", "# weighed again\nNA,"),
    "np.savetxt's header": "# " + CLEAN,
    "units": CLEAN.replace("kind\n", "kind\n(mm),g,,\n"),
    "headings above": "Body,,Place,Result\n" + CLEAN,
    "R's write.table": written(
        [ROWS[0], *([at, *row] for at, row in enumerate(ROWS[1:], 1))], delimiter=" ", quoting=1
    ),
    "R's row names, with commas": written([ROWS[0], *([at, *row] for at, row in enumerate(ROWS[1:], 1))]),
    "UTF-32": CLEAN.encode("utf-32"),
    "pandas' index": written([[str(at - 1) if at else "", *row] for at, row in enumerate(ROWS)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_gives_the_clean_files_values(tmp_path, form):
    check_clean(load(saved(tmp_path, FORMS[form]), targets="kind"))


def test_columns_without_a_header_are_numbered_from_one(tmp_path):
    check_clean(load(saved(tmp_path, written(ROWS[1:])), targets=4))
    assert "called 1 to 4" in refusal(tmp_path / "t.csv")
    spaced = load(saved(tmp_path, " 1.5  2 0\n 2.5  7 1\n"), targets=3)
    assert spaced.inputs[0].values.tolist() == [[1.5, 2], [2.5, 7]]


def test_other_containers_give_the_same_digest(tmp_path):
    frame = pd.read_csv(saved(tmp_path, CLEAN))
    frame.to_excel(tmp_path / "t.xlsx", index=False, startrow=2, startcol=1)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.astype({"île": "category"}).to_hdf(tmp_path / "t.h5", key="birds", format="table")
    saved(tmp_path, gzip.compress(CLEAN.encode()), "t.csv.gz")
    saved(tmp_path, written(ROWS[:3]), "part2.csv")
    saved(tmp_path, written([row[::-1] for row in [ROWS[0], *ROWS[3:]]]), "part10.csv")
    frame.to_feather(tmp_path / "t.feather")
    frame.fillna({"île": ""}).to_stata(tmp_path / "t.dta", write_index=False, version=118)
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    names = ("t.csv", "t.xlsx", "t.parquet", "t.h5", "t.csv.gz", "part*.csv", "t.feather", "t.dta", "t.jsonl")
    sources = [load(tmp_path / name, targets="kind") for name in names]
    for source in sources:
        check_clean(source)
    assert len({source.description.digest for source in sources}) == 1


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("36.7", "3b.7"), 'line 5: column "length" has "3b.7"'),
        (CLEAN.replace("36.7", "inf"), 'line 5: column "length" has "inf"'),
        (CLEAN.replace("36.7", "3_6"), 'has "3_6"'),
        (CLEAN.replace("36.7", '"36,7"'), 'has "36,7"'),
        (CLEAN.replace("36.7,", ""), "line 5 has 3 cells, but the header has 4"),
        (CLEAN.replace('"', ""), "line 3 has 5 cells, but the header has 4"),
        (CLEAN.replace('north"', "north"), "line 3: a cell's quotes do not match"),
        (CLEAN.replace("Zoë,a", "Zoë,A"), 'both "A" and "a"'),
        (CLEAN.replace("mass", "length"), 'two columns called "length"'),
        (CLEAN + CLEAN, "line 8 repeats the header"),
        (CLEAN + "Source: a survey\n", "line 8 has 1 cell"),
        ("name,x,kind\nu,1,5\nv,2,6\nTotal,3,11\n", "line 4 looks like a total"),
        ("x,w,kind\nlost,lost,a\n1,2,a\n3,4,b\n5,6,a\n", 'line 2: column "x" has "lost"'),
        ("name,x,kind\nu,1,5\nv,2,6\nw,3,7\nMean,2,6\nSD,1,1\n", "line 5 looks like a summary"),
        ("id,400,402\n" + "".join(f"s{n},{n % 3},{n % 4}\n" for n in range(9)), "as years or wavelengths"),
        ("2019,2020,2021,2022\n" + "".join(f"{n},3000,{n * n},1\n" for n in range(9)), "as years or wavelengths"),
        ("Lyon, France\nx,y,z\n" + "1,2,3\n" * 5, 'no column "kind". It has: x, y, z'),
        (CLEAN.replace("Zoë,a", "Zoë,a."), 'both "a" and "a."'),
        (CLEAN.replace(",b\n", ",NA\n").replace(",a\n", ",EU\n"), "list all in data.classes"),
        (("x,kind\n" + "1.5,恶性\n2,良性\n" * 9).encode("gbk"), "Set data.table.encoding"),
        (("x,kind\n" + "1.5,悪性\n2,良性\n" * 9).encode("shift_jis"), "Set data.table.encoding"),
        (CLEAN.encode("utf-16-le"), "utf-16-le"),
        ('{"x": {"a": 1}, "kind": 1}\n', '"x" holds objects'),
        ('{"x": [1, 2], "kind": 1}\n{"x": [3], "kind": 0}\n', "holds lists of different lengths"),
        ("@relation t\n@attribute x string\n@data\nu\n", "as ARFF"),
        ('x,kind\n"1,234",a\n"2,500",b\n', "may be 1234 or 1.234. Set data.table.decimal"),
        ("x;kind\n1.234;a\n2.500;b\n", "may be 1.234 or 1234"),
        ("x,kind\n12 kg,a\n13 kg,b\n", 'has "12 kg"'),
        ("x,kind\n2024-01-02,a\n2024-01-03,b\n", "holds dates"),
        ("x,kind\n" + "".join(f"name {n}b,{n % 2}\n" for n in range(30)), "like names or free text"),
        ("1,2,x3\n4,5,6\n7,8,9\n", "may be a header"),
        ("Birds,,\n4,5,6\n7,8,9\n", "may be a title or a row with missing values"),
        ("x,kind\n", "a header and no rows"),
        ("", "no rows"),
        (CLEAN.replace("kind", "kinds"), 'Did you mean "kinds"?'),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_place(tmp_path, content, words):
    assert words in refusal(saved(tmp_path, content), targets="kind")


def test_the_options_that_the_messages_name_settle_it(tmp_path):
    def values(content, **keys):
        return load(saved(tmp_path, content), **{"targets": "kind", **keys}).inputs[0].values[:, 0].tolist()

    assert values("x;kind\n1.234;a\n2.500;b\n", table={"decimal": ","}) == [1234, 2500]
    assert values("1,2,x3\n4,5,6\n7,8,9\n", table={"header": True}, targets="x3") == [4, 7]
    assert values("Birds,,\n4,5,6\n7,8,9\n", table={"skip": 1}, targets=3) == [4, 7]
    assert values("x,kind\n1,a\n2,b\n3+,a\n", categorical=["x"]) == [0, 1, 2]
    missing = values("x,kind\n1,a\nlost,b\n-99.0,a\n", table={"missing": ["lost", -99]})
    np.testing.assert_array_equal(missing, [1, np.nan, np.nan])


def test_a_workbook_with_two_tables_or_an_uncomputed_formula_is_refused(tmp_path):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("More")):
        for row in ROWS:
            sheet.append(row)
    book.active["B2"] = "=1+1"
    book.save(tmp_path / "t.xlsx")
    assert "several sheets: Sheet, More" in refusal(tmp_path / "t.xlsx", targets="kind")
    assert "cell B2 has a formula" in refusal(tmp_path / "t.xlsx", targets="kind", table={"name": "Sheet"})
    check_clean(load(tmp_path / "t.xlsx", targets="kind", table={"name": "More"}))


@given(st.floats(-1e12, 1e12), st.integers(0, 6))
def test_a_number_reads_back_in_either_convention(value, places):
    english = f"{value:,.{places}f}"
    german = english.translate(str.maketrans(",.", ".,"))
    assert number(english, ".") == number(german, ",") == float(english.replace(",", ""))


def birds(rows=96):
    x, y = blobs(rows).values()
    frame = pd.DataFrame({"tag": [f"{row:04}" for row in range(rows)], "a": x[:, 0].astype(float), "b": 100 * y + 3.0})
    frame["place"] = np.array(["hill", "=shore", "wood", None])[np.arange(rows) % 4]
    frame.loc[::7, "a"] = np.nan
    return frame.assign(kind=np.array(["auk", "emu", "tit"])[y], w=1 + np.arange(rows) % 3)


def test_preprocessing_is_scikit_learns_fitted_on_the_training_rows(tmp_path):
    frame = birds().replace({"place": {"wood": "hill"}}).fillna({"place": "bog"})
    frame.loc[95, "place"] = "only held out"
    frame.to_csv(tmp_path / "t.csv", index=False)
    source = load(tmp_path / "t.csv", targets="kind", id="tag", weights="w", normalize="standard")
    ours = source.assemble(source.fetch(np.arange(96), False, 0), source.fit(np.arange(60)), torch.float64)[0]
    numbers = weighted_preprocessing(frame[["a", "b"]], range(60), frame.w[:60])
    places = OneHotEncoder(handle_unknown="ignore").fit(frame[["place"]][:60]).transform(frame[["place"]]).toarray()
    np.testing.assert_allclose(ours[:, :-1], np.hstack([numbers, places]), atol=1e-12)
    assert not ours[:, -1].any()
    assert source.description.ids[:2].tolist() == ["0000", "0001"]


def test_a_table_of_numbers_is_the_same_experiment_as_its_arrays(lab):
    x, y = blobs().values()
    pd.DataFrame(x.astype(float)).assign(y=y).to_csv(lab.path / "t.csv", index=False)
    lab.config({"data.normalize": "standard"})
    arrays, table = lab.train(out=None), lab.train("--fresh", out=None, settings={"data.path": "t.csv"})
    assert table.run.name.startswith(arrays.run.name)
    assert table.bits() == arrays.bits()


def test_a_table_keeps_the_promise_and_its_models_predict_anywhere(lab):
    frame = birds()
    frame.to_csv(lab.path / "t.csv", index=False)
    lab.config({"data": {"path": "t.csv", "targets": "b", "id": "tag", "normalize": "standard", "task": "regression"}})
    settings = {"data.normalize_targets": "standard"}
    lab.check_promise(threads=(3,))
    done = lab.sweep(settings=settings)
    assert lab.command("test", done.run, "--json").json["trials"] == done.json["trials"]

    new = frame.drop(columns="b").iloc[[0, 1, 2, 3], ::-1].replace({"place": {"hill": "moon"}})
    new.rename(columns=str.upper).to_csv(lab.path / "new.csv", sep=";", decimal=",", index=False)
    assert '"moon"' in lab.command("predict", done.run, "new.csv", "--output", "out.h5").stderr
    predicted = read_h5(lab.path / "out.h5")
    assert predicted["ids"].tolist() == [b"0000", b"0001", b"0002", b"0003"]
    lab.command("export", done.run, "--output", "exported")
    with pytest.warns(UserWarning, match='"moon"'):
        exported = runpy.run_path(str(lab.path / "exported/load.py"))["predict"](new)[0]
    np.testing.assert_allclose(exported, predicted["predictions"], rtol=1e-5)
    columns = json.loads((lab.path / "exported/fold-1/preprocessing.json").read_text())["inputs"][0]["columns"]
    assert columns[1] == {"name": "place", "categories": ["", "=shore", "hill", "wood"], "unseen": []}


def test_new_rows_without_a_header_may_not_shift(lab):
    x, y = blobs().values()
    np.savetxt(lab.path / "t.csv", np.c_[y, x], delimiter=",")
    np.savetxt(lab.path / "new.csv", x, delimiter=",")
    run = lab.train(settings={"data": {"path": "t.csv", "targets": 1, "exclude": [7]}}).run
    assert (
        "Keep every column in its place" in lab.command("predict", run, "new.csv", "--output", "o.csv", status=2).stderr
    )


def test_categories_reach_embeddings_as_codes_in_which_0_is_unknown(lab):
    table = visits()
    table.loc[5, "site"] = None
    table.to_csv(lab.path / "visits.csv", index=False)
    lab.config(VISITS | {"data.encode_categories": "codes", "model": part("methods:Embedded"), "train.shard_size": 8})
    done = lab.check_promise(threads=(3,))
    assert (done.weights["tables.0.weight"].shape, done.weights["head.weight"].shape) == ((5, 2), (2, 5))
    lab.command("export", done.run, "--output", "exported")
    exported = runpy.run_path(str(lab.path / "exported/load.py"))
    with pytest.warns(UserWarning, match="south"):
        _, codes = exported["prepare"]([table[:4].assign(site=["west", "south", None, "east"])], exported["load"](1)[1])
    assert codes.tolist() == [[4], [0], [1], [2]]  # a missing value is a category, which sorts first
    assert "no embeddings" in lab.refusal(settings={"model": "mlp"})
