"""The rehearsal: the user's code on a few rows, through the engine and through plain PyTorch."""
