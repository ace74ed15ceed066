"""The plan that a launch prints before any model loads, and its warnings."""
