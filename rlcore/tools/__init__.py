"""Runs a user's tools, environments and verl agent loops, so that a fault in one call stays in that call."""
