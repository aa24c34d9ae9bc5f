"""Rules on imports that import-linter cannot state."""

import re

from tests.support.lab import ROOT


def test_nothing_imports_from_a_test_file():
    files = [path for folder in ("tests", "tools", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    assert [path for path in files if re.search(r"^\s*(from|import) tests\b.*\btest_", path.read_text(), re.M)] == []


def test_a_dask_worker_and_the_command_line_load_no_torch(lab):
    script = (
        "import sys, parallel_trainer.commands; light = set(sys.modules); import parallel_trainer.execution.dask_task"
    )
    lab.python("-c", f"{script}; assert 'numpy' not in light and 'torch' not in sys.modules")


def test_the_preload_starts_before_the_slow_imports(lab):
    script = "import sys, parallel_trainer.data.sklearn_preload"
    lab.python("-c", f"{script}; assert not {{'torch', 'numpy', 'pandas', 'sklearn'}} & sys.modules.keys()")
