"""A round on several worker processes of one machine."""
