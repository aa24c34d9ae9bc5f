"""Loading the code that a config names, and telling when that code has changed."""
