"""Stands in for `verl.experimental`."""
