"""Alembic migrations of the registry. A released one is never edited: add another."""
