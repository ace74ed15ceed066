"""Recognises secrets, and removes them from text."""
