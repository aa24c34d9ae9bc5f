"""Scoring rows: their outputs, and the metrics of those."""
