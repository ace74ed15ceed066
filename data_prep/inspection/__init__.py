"""The parts of `python -m data_prep.inspect`."""
