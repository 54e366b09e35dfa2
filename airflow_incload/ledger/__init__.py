"""What a target stores beside its table: each stream's state, the log, and lists of rejects, edits and partitions."""
