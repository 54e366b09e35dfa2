"""The Delta Lake target."""
