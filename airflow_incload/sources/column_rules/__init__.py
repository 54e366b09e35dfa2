"""Column rules, which exclude, rename, convert and mask the columns of any source as it is read."""
