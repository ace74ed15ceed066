"""The scheduling logic of pipelined training: when a prompt may start, and how devices are divided."""
