"""The typed settings, and how a launch becomes them. Nothing here imports torch."""
