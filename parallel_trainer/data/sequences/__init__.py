"""Recordings and videos: reading their frames, cutting windows from them, and the order in which those train."""
