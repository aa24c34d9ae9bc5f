"""Readers of tables, and what their cells mean."""
