"""Commands that write training data: `python -m data_prep.NAME`."""
