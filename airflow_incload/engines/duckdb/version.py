"""Which DuckDB is installed."""

import duckdb

SINCE_2 = not duckdb.__version__.startswith("1.")
"""DuckDB 2 brought triggers and ``setval``, and streams results in another way."""
