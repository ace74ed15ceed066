"""Plain functions and types: no Ray, no process groups, no global settings."""
