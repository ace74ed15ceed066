"""Stands in for `verl.tools.utils`."""
