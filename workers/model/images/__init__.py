"""Gives a vision-language model the features and the positions of its images."""
