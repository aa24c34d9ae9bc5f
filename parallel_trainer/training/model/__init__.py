"""The user's module, made ready to train: flat parameters, buffers, layer rules and memory format."""
