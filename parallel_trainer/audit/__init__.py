"""Checks of the promise: `verify` an experiment, `diff` two runs, and `replay` one."""
