"""Counts that show how busy the native engine would keep a GPU. They need no GPU."""
