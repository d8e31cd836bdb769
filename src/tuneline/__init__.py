"""Fine-tune a language model from one YAML file. Only the names in `__all__` are public."""

from tuneline.config.loading import load_config
from tuneline.errors import ConfigError, DataError, Paused, Refused, TunelineError

__all__ = ["ConfigError", "DataError", "Paused", "Refused", "TunelineError", "load_config"]
