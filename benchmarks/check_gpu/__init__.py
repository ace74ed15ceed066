"""`make check-gpu`: the checks of the GPU path, in parts that each take a few minutes."""
