"""`fold.epochs` resumes to the same bits, or starts again and says why; `fold.log` steers a search."""

import json

import pytest

from tests.support.slow import one_in

SAVED = ["a copy", "a file", "an object", "a view"]
NOT_SAVED = {
    "a generator": '"endless" holds a generator',
    "a count": "enumerate counts its epochs too",
    "a function": "raised UnboundLocalError after its resume",
    "a hook": "a tensor with a new hook",
    "workers": '"loader" holds a new',
}


def epochs_run(lab):
    notes = sorted(lab.path.glob("epoch-*.note"), key=lambda path: int(path.stem.rpartition("-")[2]))
    found = [int(path.readlink().name) for path in notes]
    for path in notes:
        path.unlink()
    return found


def killed_in(lab, epoch):
    expected = lab.train().bits()
    epochs_run(lab)
    lab.write(f"kill-{epoch}", "")
    done = lab.train()
    assert "SIGKILL" in done.stderr and done.bits() == expected
    return done


@pytest.mark.parametrize("keeps", SAVED)
def test_a_kill_costs_one_epoch_and_no_bit(lab, keeps):
    lab.fit("looping", {"checkpoint.every_seconds": 0}, keeps=keeps, workers=2 * (keeps == "a file"))
    assert (killed_in(lab, 3).folder / "files/log.txt").read_text() == "0 1 2 3 4 5 "
    assert epochs_run(lab) == [0, 1, 2, 3, 3, 4, 5]


@pytest.mark.parametrize("keeps", NOT_SAVED)
def test_state_that_cannot_be_saved_makes_the_fold_start_again(lab, keeps):
    lab.fit("looping", {"checkpoint.every_seconds": 0}, keeps=keeps, workers=int(keeps == "workers"))
    assert NOT_SAVED[keeps] in killed_in(lab, 3).stderr
    assert epochs_run(lab)[-5:] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("epoch", one_in(2, [5, 1, 3]))
def test_a_second_loop_goes_on_too(lab, epoch):
    lab.fit("two_loops")
    done = killed_in(lab, epoch)
    assert [line["epoch"] for line in done.history] == [1, 2, 3, 4, 5, 6]


HALVING = {
    "grid": {"fit.args.lr": [1e-5, 0.03, 1e-4, 1e-3]},
    "pruning": {"name": "halving", "factor": 2},
    "split.folds": 2,
}


@pytest.mark.parametrize(("name", "logged"), [("looping", "log/val_loss"), ("only_logging", "log/loss")])
def test_halving_ranks_by_the_logs_and_leaves_the_winner_as_it_would_be_alone(lab, name, logged):
    lab.fit(name, HALVING)
    done = lab.sweep(threads=2)
    ranking = done.json["ranking"]
    assert [own["pruned_at"] for own in ranking] == [None, 2, 1, 1] and ranking[0]["trials"] == [2]
    lines = [(done.run / f"trial-{ranking[1]['trials'][0]}/fold-{fold}/history.jsonl") for fold in (1, 2)]
    second = [json.loads(path.read_text().splitlines()[1])["validation"][logged] for path in lines]
    assert ranking[1]["pruned_score"] == pytest.approx(sum(second) / 2)
    lab.fit(name, {"split.folds": 2}, lr=0.03)
    assert lab.train().fold["fingerprint"] == done.json["folds"][2]["fingerprint"]


def test_halving_needs_its_value_logged(lab):
    lab.fit("only_logging", HALVING, name="error")
    assert "fold.log(loss=…)" in lab.sweep(status=(1, 2)).stderr


def test_fits_that_end_at_a_rung_are_not_pruned_there(lab):
    lab.fit("looping", HALVING | {"pruning.min_epochs": 2}, epochs=2)
    assert {fold["status"] for fold in lab.sweep().json["folds"]} == {"finished"}


@pytest.mark.parametrize("more", [{}, {"split.nested": 2}], ids=["inner rows", "nested"])
def test_tpe_gives_the_same_search_on_any_workers(lab, more):
    search = {"method": "tpe", "trials": 3, "wave": 2, "space": {"fit.args.noise": {"uniform": [0, 99]}}}
    lab.fit("shares", {"search": search, "split.folds": 2} | more)
    done = lab.sweep()
    assert len(done.json["ranking"]) == 3 and done.json["score"]["method"] != "optimistic"
    assert lab.sweep(threads=3).bits() == done.bits()
