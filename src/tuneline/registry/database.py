"""Open the registry on SQLite or Postgres, and keep its password out of every message."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError, DBAPIError

from tuneline.errors import Refused, TunelineError, missing_extra
from tuneline.registry.address import registry_url

VERSION_TABLE = "tuneline_version"
WRITER_LOCK = int.from_bytes(b"tuneline")
_FORMS = "Write sqlite:////path/to/file.db or postgresql://USER@HOST:PORT/DATABASE."


def parse(configured: str | None) -> sql.URL:
    """Refusals never quote the URL: a malformed one can have its password anywhere."""
    text = registry_url(configured)
    try:
        url = sql.make_url(text)
    except (ArgumentError, ValueError):
        raise Refused("The registry's address is not a URL.", _FORMS, id="registry-url") from None
    backend = url.get_backend_name()
    if backend == "sqlite" and url.database:
        path = os.path.expanduser(url.database)
        if not os.path.isabs(path):
            raise Refused(
                f"The registry's path {path} is relative, so each job would find another file.",
                f"Write sqlite:///{os.path.abspath(path)}",
                id="registry-url",
            )
        return url.set(database=path)
    if backend not in ("postgres", "postgresql"):
        raise Refused("The registry must be SQLite or Postgres.", _FORMS, id="registry-url")
    if "@" in f"{url.host}{url.database}":
        raise Refused(
            "The registry's URL has more than one @.",
            "Write an @ in the password as %40.",
            id="registry-url",
        )
    if not importlib.util.find_spec("psycopg"):
        raise missing_extra("A Postgres registry", "postgres")
    # Supabase offers pooler URLs with this flag, which is Prisma's and unknown to libpq.
    return url.set(drivername="postgresql+psycopg").difference_update_query(["pgbouncer"])


def shown(url: sql.URL) -> str:
    bare = sql.URL.create(url.get_backend_name(), url.username, None, url.host, url.port)
    return f"{bare}/{url.database or ''}"


def _engine(url: sql.URL) -> sql.Engine:
    if url.get_backend_name() == "sqlite":
        # The default rollback journal stays: WAL does not work on network filesystems.
        settings: dict[str, object] = {"timeout": 30, "isolation_level": None}
    else:
        # A transaction-mode pooler loses prepared statements between transactions.
        settings = {"prepare_threshold": None, "connect_timeout": 10}
    return sql.create_engine(url, connect_args=settings, poolclass=sql.NullPool)


@contextmanager
def _transaction(url: sql.URL) -> Iterator[sql.Connection]:
    try:
        with _engine(url).begin() as connection:
            yield connection
    except DBAPIError as error:
        said = " ".join(str(error.orig).split())
        for secret in (url.password, *url.normalized_query.get("password", ())):
            said = said.replace(secret, "***") if secret else said
        raise TunelineError(
            f"Registry {shown(url)}: {said.rstrip('.')}.",
            "Check the address, the password and the network. Supabase's direct host needs IPv6; "
            "its poolers do not."
            if url.host
            else "Check the file and its folder's permissions.",
            id="registry-unreachable",
        ) from None


def _migrate(connection: sql.Connection) -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    config.set_main_option("script_location", "tuneline.registry:migrations")
    try:
        command.upgrade(config, "head")
    except CommandError:
        raise Refused(
            "The registry's tables were made by a newer tuneline.",
            "Upgrade tuneline.",
            id="newer-format",
        ) from None


@contextmanager
def writing(url: sql.URL) -> Iterator[sql.Connection]:
    """One transaction on up-to-date tables. Writers take turns, so they may look and then write."""
    on_file = url.get_backend_name() == "sqlite"
    if on_file:
        Path(str(url.database)).parent.mkdir(parents=True, exist_ok=True)
    with _transaction(url) as connection:
        if on_file:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            # Both end with the transaction, so they also hold behind a pooler.
            connection.exec_driver_sql("SET LOCAL lock_timeout = '30s'")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({WRITER_LOCK})")
        _migrate(connection)
        yield connection


@contextmanager
def reading(url: sql.URL) -> Iterator[sql.Connection | None]:
    """None if nothing was ever registered. Reading creates no file and no table."""
    if url.get_backend_name() == "sqlite" and not os.path.exists(str(url.database)):
        yield None
        return
    with _transaction(url) as connection:
        yield connection if sql.inspect(connection).has_table(VERSION_TABLE) else None
