"""A simulated GPU: the project's own workers run on fake CUDA tensors, which have shapes and no values.

It counts memory, and fails on a tensor that is on the wrong device or has been freed. It runs no kernel, so nothing
that it shows is a GPU run. docs/memory.md says what it covers.
"""
