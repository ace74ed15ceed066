"""What `python -m trainer.estimate` works out: whether a run fits, how long a step takes, and what to change."""
