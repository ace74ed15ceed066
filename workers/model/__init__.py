"""Runs an unchanged transformers model on packed tokens. Training and generation share this."""
