"""The ragged batch, and how it is divided and packed."""
