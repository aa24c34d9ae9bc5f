"""The docs are true: the tutorial and the examples run, the reference is current, and links lead somewhere."""

import doctest
import inspect
import multiprocessing
import re
import runpy
import shlex
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
import pytest

import parallel_trainer as pt
from tests.support.lab import ROOT
from tests.support.slow import one_in

DOCS = ROOT / "docs"
WITH_EXAMPLES = [
    *(name for name in pt.__all__ if inspect.isfunction(getattr(pt, name))),
    "TrainerClassifier",
    "TrainerRegressor",
]


def in_a_fork(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def run_example(name):
    example, report = doctest.DocTestParser().get_doctest(getattr(pt, name).__doc__, {}, name, None, 0), []
    doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    return [step.want for step in example.examples], "".join(report)


@pytest.mark.parametrize("name", one_in(4, WITH_EXAMPLES))
def test_the_example_in_a_docstring_runs(lab, forked_api, monkeypatch, name):
    (lab.path / "empty").mkdir()
    monkeypatch.chdir(lab.path / "empty")
    outputs, failures = in_a_fork(run_example, name)
    assert any(outputs), "it needs an example that shows a result"
    assert not failures, failures


def test_the_tutorial_runs(lab):
    for language, text in re.findall(r"```(\w+)\n(.*?)```", (DOCS / "tutorial.md").read_text(), re.DOTALL):
        if named := re.match(r"# (\S+\.\w+)\n", text):
            lab.write(named[1], text)
        elif language == "python":
            lab.python("-c", text)
        else:
            for line in text.splitlines():
                program, *words = shlex.split(line)
                assert "Warning" not in (lab.python if program == "python" else lab.command)(*words).stderr
    assert (lab.path / "net/report.html").exists()
    for name in ("predictions.csv", "theirs.csv"):
        assert list(pd.read_csv(lab.path / name).prediction) == ["malignant"] * 5


def test_the_config_reference_is_made_from_the_schema():
    page = runpy.run_path(str(DOCS / "make_config_page.py"))["page"]()
    assert (DOCS / "config.md").read_text() == page, "run python docs/make_config_page.py"


def test_every_page_is_in_the_readme_and_every_link_leads_somewhere():
    readme = ROOT / "README.md"
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme.read_text()] == []
    for page in [readme, *DOCS.glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page, anchor)
