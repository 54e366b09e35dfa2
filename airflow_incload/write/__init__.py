"""The write path, from a batch to its commit. Start at ``load.py``."""
