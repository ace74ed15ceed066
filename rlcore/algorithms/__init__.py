"""The formulas, as small pure functions."""
