"""Validation and its metrics."""
