"""The jobs that the commands and the Python functions share, and those functions."""
