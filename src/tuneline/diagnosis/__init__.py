"""The causes behind `why`."""
