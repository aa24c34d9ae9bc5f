"""Kinds of file, each written so that a kill leaves it whole or absent."""
