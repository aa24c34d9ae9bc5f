"""`assess`: from the held-out predictions to intervals, baselines and an honest score."""
