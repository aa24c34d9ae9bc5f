"""What is trained, its identity, and the run folder that belongs to it."""
