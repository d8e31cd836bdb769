"""Fine-tune a language model from one YAML file. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tuneline.errors import ConfigError, DataError, Paused, Refused, TunelineError

if TYPE_CHECKING:
    from tuneline.config.loading import load_config
    from tuneline.pipeline.run import run
    from tuneline.preflight.check import check

__all__ = [
    "ConfigError",
    "DataError",
    "Paused",
    "Refused",
    "TunelineError",
    "check",
    "load_config",
    "run",
]

# On first use, so that a command that needs no torch never waits for it.
_MODULES = {"check": "preflight.check", "load_config": "config.loading", "run": "pipeline.run"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tuneline' has no attribute {name!r}")
    return getattr(import_module(f"tuneline.{_MODULES[name]}"), name)
