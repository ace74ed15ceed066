"""The arithmetic of pipelined training: when a prompt may start, and how devices are divided."""
