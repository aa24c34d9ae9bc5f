"""What follows from a run's folds: their results, the ranking, and the out-of-fold predictions."""
