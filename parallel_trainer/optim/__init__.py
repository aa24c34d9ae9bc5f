"""Optimizers and schedules over one flat vector of weights."""
