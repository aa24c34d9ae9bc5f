"""What each fold fits on its own training rows."""
