"""The ledger: each stream's state, the load log, and the lists of rejected rows, edits and partitions."""
