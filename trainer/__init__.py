"""The driver: it holds the algorithm and no model."""
