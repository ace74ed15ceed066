"""Validation and its metrics, and the jobs of `trainer.evaluate` and `trainer.generate`."""
