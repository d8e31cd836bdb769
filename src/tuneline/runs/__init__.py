"""The run folder: atomic commits, receipts, lease and metrics."""
