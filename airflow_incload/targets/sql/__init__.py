"""A table in a SQL database, and the ledger beside it."""
