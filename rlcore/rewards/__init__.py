"""Reward functions, and how their results become grades."""
