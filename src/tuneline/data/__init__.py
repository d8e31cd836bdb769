"""From sources to examples, and their order."""
