"""The ways of training, and what each gives the loop."""
