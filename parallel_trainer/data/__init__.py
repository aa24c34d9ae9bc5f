"""Reading data, splitting it into folds, and cutting it into batches and shards."""
