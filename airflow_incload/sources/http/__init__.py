"""A JSON API."""
