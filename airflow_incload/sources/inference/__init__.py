"""The one type inference: for files, APIs and Python records."""
