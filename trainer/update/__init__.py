"""From a step's episodes to advantages and optimizer steps."""
