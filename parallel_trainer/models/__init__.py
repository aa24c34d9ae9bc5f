"""The built-in models, and the recurrent layers that users may build their own from."""
