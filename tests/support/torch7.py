"""Float64 trajectories that Torch7 computed."""

import json
from pathlib import Path

import pytest

REFERENCE = json.loads(Path(__file__).with_name("torch7.json").read_text())


def cases(group, word=""):
    chosen = [case for case in REFERENCE[group] if word in case["name"]]
    return pytest.mark.parametrize("case", chosen, ids=[case["name"] for case in chosen])
