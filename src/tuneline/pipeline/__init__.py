"""Which step a run needs next, and doing it."""
