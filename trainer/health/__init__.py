"""Finds what has gone wrong in a run, and acts on a collapse."""
