"""Each name that the release offered still works as it did, or has its step in CHANGELOG.md."""

import json

from tests.compatibility.public_names import public_names, unannounced
from tests.support.lab import ROOT


def test_each_released_name_is_unchanged_or_in_the_changelog():
    """The fields of `--json` are checked where the commands run, in test_stored_runs.py."""
    released = json.loads((ROOT / "tests/stored/915b10c/names.json").read_text())
    released = {name: detail for name, detail in released.items() if not name.startswith("json ")}
    assert unannounced(released, public_names()) == []


def test_a_name_may_be_added_but_not_dropped_or_changed_in_silence():
    released = {"config seed": "1", "command clean": "", "command clean --dry-run": ""}
    assert unannounced(released, released | {"config new": ""}, "") == []
    today = {"config seed": "2"}
    expected = ["config seed: 1 → 2", "command clean is gone"]
    assert unannounced(released, today, "A clean `seeds` and `--seed`.") == expected
    assert unannounced(released, today, "`seed` is 2. Delete files by hand, not with `clean RUN`.") == []
