"""Load, resize, export and sample models."""
