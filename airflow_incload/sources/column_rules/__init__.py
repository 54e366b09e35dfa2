"""Column rules: what any source leaves out, renames, converts and masks before its rows go anywhere."""
