"""What Delta and Iceberg share. The modes run on a working copy in DuckDB, and what they change is one commit."""
