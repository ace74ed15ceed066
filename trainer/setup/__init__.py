"""Checks a launch, loads its plugins and starts its workers."""
