"""A trained model on the disk: written as a folder for `from_pretrained`, and read back from a checkpoint."""
