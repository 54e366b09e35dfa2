"""Type inference, shared by files, APIs and Python records."""
