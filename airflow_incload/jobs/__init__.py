"""Whole steps as plain functions. Operators, the command and the UI all call these."""
