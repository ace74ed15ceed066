"""The host's side of a step: which sequences run, where their keys are, and what they have generated."""
