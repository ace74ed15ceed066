"""The workers that the driver calls: those that train, generate, or do both."""
