"""Rollout functions of several turns: the tool loop, a user's own agent, and verl's agent loops."""
