"""Stands in for `verl.workers.rollout`."""
