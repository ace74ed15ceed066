"""Stands in for `verl.tools`."""
