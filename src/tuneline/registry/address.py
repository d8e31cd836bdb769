"""Which database is the registry. Opening it is left to others, so this imports no driver."""

import os
from pathlib import Path


def registry_url(configured: str | None = None) -> str:
    """The result can hold a password: never store or print it."""
    home = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    default = f"sqlite:///{home / 'tuneline' / 'registry.db'}"
    return configured or os.environ.get("TUNELINE_REGISTRY", "").strip() or default


def is_remote(configured: str | None = None) -> bool:
    return not registry_url(configured).startswith("sqlite")
