"""Stands in for `verl.workers`."""
