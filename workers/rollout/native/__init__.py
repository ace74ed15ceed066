"""The native engine: continuous batching over a paged cache, on torch alone."""
