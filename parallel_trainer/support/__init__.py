"""Small tools that every layer may use. Nothing here knows of training."""
