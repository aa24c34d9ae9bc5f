"""Checks of an experiment before it trains. They return findings, and change nothing."""
