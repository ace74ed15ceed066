"""A model sharded with FSDP2: scoring, gradients, the optimizer and export."""
