"""A run folder, and the files that its folds share."""
