"""Reads the text of one turn of the model, in each tool call format."""
