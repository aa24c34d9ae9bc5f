"""What to train next: a command's folds, those that other runs have already, and the decisions of a search."""
