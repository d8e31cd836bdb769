"""The `publish` and `evaluate` sections."""

from typing import Literal

from pydantic import Field

from tuneline.config.section import Section


class Publish(Section):
    repo: str | None = None
    """Hub id, or a pattern such as `lab/{name}`. Unset: nothing is published."""
    private: bool = False
    """Create the repo as private."""
    register_: bool = Field(False, alias="register")
    """Also write the model to the registry."""
    clean: Literal["none", "checkpoints", "all"] = "checkpoints"
    """What to delete locally once the upload is verified."""


class Evaluate(Section):
    tasks: list[str] = []
    """lm-eval tasks."""
    include_path: str | None = None
    """A folder of local task files."""
    limit: int | None = Field(None, ge=1)
    """Evaluate only this many rows of each task."""
