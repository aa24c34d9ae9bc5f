"""Checks that take too long, or need too much, for `make test`. The Makefile has a target for each."""
