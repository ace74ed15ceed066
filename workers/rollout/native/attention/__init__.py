"""Attention over the paged KV cache, in Triton and in plain torch."""
