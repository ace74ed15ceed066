"""Stands in for `verl.utils`."""
