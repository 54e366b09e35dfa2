"""One parser for each file format. They add rows to ``Records``, which infers the types."""
