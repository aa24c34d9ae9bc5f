"""Starting, stopping and talking to processes. Nothing here knows of training."""
