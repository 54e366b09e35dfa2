"""What else is done to a loaded table, with the write path's own steps."""
