"""`assess`, `compare` and `report`: the commands that judge a run's results, and change nothing in its folds."""
