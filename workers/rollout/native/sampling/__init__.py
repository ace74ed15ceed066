"""Draws each sequence's next token, in Triton and in plain torch."""
