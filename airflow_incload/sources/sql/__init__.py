"""A table or query in a SQL database."""
