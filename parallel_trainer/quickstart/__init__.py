"""`inspect` and `init`: from a data file to a first config."""
