"""One module for each format. Each splits a file into pieces, and leaves the guessing of types to others."""
