"""Which engine trains a run."""

from tuneline.training import ranks
from tuneline.training.engines.engine import Engine, Setup
from tuneline.training.engines.local import Local


def build_engine(setup: Setup) -> Engine:
    """One process has nothing to share, whatever train.parallel says."""
    if ranks.count() == 1:
        return Local(setup)
    # Each library is imported only where it is used: DeepSpeed is optional, and all take seconds.
    if setup.config.train.parallel == "ddp":
        from tuneline.training.engines.ddp import Ddp

        return Ddp(setup)
    if setup.config.train.parallel == "fsdp":
        from tuneline.training.engines.fsdp import Fsdp

        return Fsdp(setup)
    from tuneline.training.engines.zero import Zero

    return Zero(setup)
