"""Pick the engine for a run."""

from tuneline.training.engines.engine import Engine, Setup
from tuneline.training.engines.local import Local


def build_engine(setup: Setup) -> Engine:
    return Local(setup)
