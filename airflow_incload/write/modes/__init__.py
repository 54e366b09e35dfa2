"""Each mode turns staged rows into a plan. A mode serves every engine, and never writes to the table."""
