"""The steps after the export: publish, register, evaluate, record."""

from tuneline.errors import Refused
from tuneline.runs.folder import RunFolder


def finish(run: RunFolder) -> None:
    config = run.config()
    if config.publish.repo or config.publish.register_ or config.evaluate.tasks:
        raise Refused("publish and evaluate cannot run in this build.", "Leave them out.")
