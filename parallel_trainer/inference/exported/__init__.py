"""What runs in an exported folder. It is copied there, with the modules that it imports."""
