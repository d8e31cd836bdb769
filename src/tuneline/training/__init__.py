"""The training loop and its tuned path."""
