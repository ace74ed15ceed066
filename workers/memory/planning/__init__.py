"""Works out from the models' configs what fits on a device and on the host."""
