"""How the models and the engine take turns with a device's memory."""
