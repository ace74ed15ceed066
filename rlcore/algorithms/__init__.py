"""The RL formulas, as small pure functions: advantages, losses, KL terms and schedules."""
