"""What the commands and the Python API do: train, sweep, test, predict, export, compare and report."""
