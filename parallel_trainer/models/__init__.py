"""The built-in models, and what a model's factory is told about the data."""
