"""Test sets, folds, and the inner and nested splits within them."""
