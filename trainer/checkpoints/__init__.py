"""The driver's side of checkpoints: where they are kept, when they are written, and what a resume checks."""
