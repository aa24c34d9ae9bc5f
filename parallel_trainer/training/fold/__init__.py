"""What is to be trained: a trial, one of its folds, and that fold's batches."""
