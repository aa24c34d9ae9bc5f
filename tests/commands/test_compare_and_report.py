import base64
import re
import shlex
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import confusion_matrix

import parallel_trainer.analysis.report  # noqa: F401  # so that each command need not import matplotlib
from parallel_trainer.analysis.charts import Setting, score_by_setting
from parallel_trainer.analysis.compare import corrected_t_test
from parallel_trainer.interface.results import Candidate
from tests.support.lab import blobs, part, read_h5


def accuracies(done):
    return np.array([fold["metrics"]["accuracy"] for fold in done.json["folds"]])


def test_without_its_correction_the_test_is_the_paired_t_test():
    differences = [0.02, -0.01, 0.03, 0.015, 0.04]
    _, interval, t, p = corrected_t_test(differences, 0)
    plain = stats.ttest_1samp(differences, 0)
    assert (t, p, *interval) == pytest.approx((plain.statistic, plain.pvalue, *plain.confidence_interval()))


def test_two_runs_are_compared_by_nadeau_and_bengios_test(lab):
    lab.config({"split.folds": 6, "train.epochs": 5})
    a, b = lab.sweep(settings={"optimizer.lr": 0}), lab.sweep()
    answer, differences = lab.command("compare", a.run, b.run, "--json").json, accuracies(b) - accuracies(a)
    t = differences.mean() / np.sqrt((1 / 6 + 16 / 80) * differences.var(ddof=1))
    assert (answer["difference"], answer["t"], answer["p"]) == pytest.approx(
        (differences.mean(), t, 2 * stats.t.sf(t, 5))
    )
    assert answer["interval"][0] > 0
    assert answer["verdict"].startswith("B is better")
    assert "one fixed seed" in lab.command("compare", a.run, b.run).stdout
    assert lab.command("compare", b.run, a.run, "--metric", "loss", "--json").json["verdict"].startswith("A is better")
    assert lab.command("compare", a.run, a.run, "--json").json["p"] is None


def test_two_trials_are_compared_with_their_seeds_pooled(lab):
    done = lab.sweep(threads=2, settings={"grid": {"optimizer.lr": [0.01, 0.0101], "seed": [1, 2]}})
    answer = lab.command("compare", done.run, "--trial", 1, "--trial", 4, "--json").json
    scores = accuracies(done).reshape(2, 2, 3)
    assert (answer["a"]["trials"], answer["b"]["trials"]) == ([1, 2], [3, 4])
    assert answer["b"]["scores"] == pytest.approx(scores[1].mean(0))
    assert answer["a"]["seed_std"] == pytest.approx(scores[0].mean(1).std(ddof=1))
    assert "spread between seeds" in answer["cautions"][0]
    assert "--trial" in lab.command("compare", done.run, done.run, status=2).stderr


def test_different_folds_or_targets_are_refused(lab):
    lab.config({"split.kind": "kfold"})
    a, b = lab.sweep(), lab.sweep(settings={"split.seed": 1})
    assert "different folds" in lab.command("compare", a.run, b.run, status=2).stderr
    lab.data(x=blobs()["x"], y=blobs()["y"][::-1])
    assert "different targets" in lab.command("compare", a.run, lab.sweep().run, status=2).stderr


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.html = path.read_text()
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_the_report_is_one_page_in_which_users_text_stays_text(lab):
    data, labels = blobs(), np.array(["$x^$ [/red]", "<script>alert(1)</script>", "{{ 7*7 }} & co"])
    lab.data(x=data["x"], y=labels[data["y"]])
    metric = {"name": "accuracy", "label": "<b>$a_$</b> [bold]\x1b[31m"}
    settings = {"metrics": [metric], "grid.optimizer.lr": [0, 0.01], "data.path": "./data.npz"}
    done = lab.sweep(settings=settings)
    assert "$x^$ [/red]" in done.stderr
    assert "\x1b" not in done.stderr

    lab.train("--trial", 2, "--fold", "all", out=done.run, settings=settings)
    page = Page(lab.path / lab.command("report", done.run, "--json").json["output"])
    assert not page.tags & {"script", "b", "link"}
    assert {*labels, "Trials, ranked", "Trial 2: optimizer.lr=0.01", done.json["folds"][3]["fingerprint"]} <= set(
        page.texts
    )
    assert page.texts.index("Metrics") > next(at for at, text in enumerate(page.texts) if "corrected for" in text)
    assert page.texts.index("Metrics") > next(
        at for at, text in enumerate(page.texts) if "predicts y (one of $x" in text
    )
    curves = [{"$x^$ [/red]", "sensitivity", "linear"}, {"$x^$ [/red]", "recall"}]
    assessed = [{"network", "linear"}, *curves, {"observed share", "boosting"}, {"x[0]"}]
    # Then the score against the setting, the training and held-out loss, and the metric.
    for link, words in zip(
        page.links, [*assessed, {"optimizer.lr", "winner"}, *[{"fold 1", "fold 2", "fold 3"}] * 2], strict=True
    ):
        assert ("fold all" in base64.b64decode(link.partition(",")[2]).decode()) == (link == page.links[-2])
        chart = ElementTree.fromstring(base64.b64decode(link.removeprefix("data:image/svg+xml;base64,")))
        assert words <= set(chart.itertext())
    joined = read_h5(done.run / "trial-2/out-of-fold.h5")
    counts = re.findall(r"rgba\([^>]*>(\d+)<", page.html)
    assert list(map(int, counts)) == confusion_matrix(joined["targets"], joined["outputs"].argmax(1)).ravel().tolist()

    (command,) = [text for text in page.texts if text.startswith("parallel-trainer sweep")]
    assert lab.command(*shlex.split(command)[1:], "--json").json["fingerprint"] == done.json["fingerprint"]


@pytest.mark.parametrize(
    ("targets", "settings", "heading"),
    [
        (blobs()["x"][:, 0], {}, "Residuals"),
        (blobs()["x"] > 0, {}, "Errors by label"),
        (
            blobs()["y"],
            {"model": part("models:Named"), "loss": part("objectives:named"), "metrics": []},
            "loss/masked, training and held out",
        ),
    ],
)
def test_the_report_suits_the_task(lab, targets, settings, heading):
    lab.data(x=blobs()["x"], y=targets)
    lab.command("report", lab.train(settings=settings).run, "--output", "page.html")
    assert heading in Page(lab.path / "page.html").texts


def test_mistakes_show_their_images_and_asking_for_less_is_no_request(lab):
    lab.data(**blobs(96, (6, 6)) | {"y": np.arange(96) // 32})
    less = "--baselines", "none", "--no-importance", "--output", "page.html"
    lab.command("report", lab.train().run, *less)
    assert sum(link.startswith("data:image/png") for link in Page(lab.path / "page.html").links) == 10
    lab.command("report", lab.train("--fold", "all").run, *less)
    assert "has no assessment" in Page(lab.path / "page.html").html


@pytest.mark.parametrize(
    ("setting", "count"),
    [
        (Setting("model", [f"architectures/models/of_the_paper.py:{size}" for size in "abc"], None, False, True), 3),
        (Setting("lr", [2e-3, 3e-3, 7e-3], (1.5e-3, 8e-3), True, False), 2),
        (Setting("lr", [2e-3, 3e-3, 7e-3], (1e-3, 3e-2), True, False), 2),
    ],
)
def test_a_setting_has_ticks_that_tell_its_values_apart(setting, count):
    chart = score_by_setting(setting, [Candidate(rank, [rank], {}, "loss", 0.1, None, None) for rank in (1, 2, 3)])
    drawn = ElementTree.fromstring(base64.b64decode(chart.partition(",")[2]))
    ticks = ["".join(own.itertext()).strip() for own in drawn.iter() if own.get("id", "").startswith("xtick")]
    assert len(set(filter(None, ticks))) >= count
