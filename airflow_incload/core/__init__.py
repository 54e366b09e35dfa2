"""Values, rules and contracts that reach no database."""
