"""Tries the user's code on a few rows, in a process of its own, before a trial trains."""
