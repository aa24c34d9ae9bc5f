"""One fold's folder."""
