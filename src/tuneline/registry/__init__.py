"""The optional model registry."""
