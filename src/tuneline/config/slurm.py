"""The `slurm` section."""

from pydantic import Field

from tuneline.config.section import Section


class Slurm(Section):
    cluster: str | None = None
    """The cluster profile. Default: picked from the host or cluster name."""
    account: str | None = None
    """The account to charge."""
    nodes: int = Field(1, ge=1)
    """Nodes per run."""
    gpus: int = Field(1, ge=0)
    """GPUs per node."""
    time: str = "04:00:00"
    """Time limit of each job."""
    restarts: int = Field(3, ge=0)
    """Spare jobs queued behind the first."""
