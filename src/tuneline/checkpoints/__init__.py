"""Save and load training state."""
