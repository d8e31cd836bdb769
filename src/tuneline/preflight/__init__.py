"""The checks behind `check`."""
