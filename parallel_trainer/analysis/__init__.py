"""`compare` and `report`: the commands that read a run's results."""
