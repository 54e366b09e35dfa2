"""The incload command."""
