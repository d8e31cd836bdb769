"""The config's schema, files and overrides."""
