"""What `make test` leaves to `make test-all`: further cases of a costly check, and some that start interpreters."""

import os

import pytest

ALL_TESTS = bool(os.environ.get("ALL_TESTS"))

slow = pytest.mark.skipif(not ALL_TESTS, reason="`make test-all` runs it")


def one_in(count, cases):
    """Return the cases of one parameter. The first, and each `count`-th after it, is not slow."""
    return [pytest.param(case, marks=[slow] if number % count else []) for number, case in enumerate(cases)]
