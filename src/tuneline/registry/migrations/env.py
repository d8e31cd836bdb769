"""Alembic's entry point: migrate inside the transaction that the caller has opened."""

from alembic import context

settings = context.config.attributes
context.configure(connection=settings["connection"], version_table=settings["version_table"])
context.run_migrations()
