"""The driver process. It runs the RL algorithm, while the workers hold the models."""
