"""Delta Lake tables. The SQL modes run on a working copy in DuckDB, and what they change becomes one commit."""
