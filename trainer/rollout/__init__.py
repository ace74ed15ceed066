"""The driver's side of generation: from rows of data to the graded episodes of a step."""
