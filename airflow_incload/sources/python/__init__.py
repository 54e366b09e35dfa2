"""A function that yields rows."""
