"""Data for supervised fine-tuning: from the rows of a file to token ids with a loss mask."""
