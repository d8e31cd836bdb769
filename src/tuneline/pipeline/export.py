"""The export step: from a finished run's checkpoint to its model folder."""

import errno
import logging

from tuneline.checkpoints.store import Saved
from tuneline.errors import Refused, TunelineError
from tuneline.models.base import open_base
from tuneline.models.export import export_model
from tuneline.runs import atomic, manifest
from tuneline.runs.folder import RunFolder
from tuneline.training.resume import pinned

log = logging.getLogger(__name__)


class CheckpointLost(TunelineError):
    """The checkpoint to export is not whole. The train receipt is gone, so training can resume."""

    default_id = "damaged-checkpoint"


def export_run(run: RunFolder) -> None:
    """Export unless that is done. The caller holds the run's lease."""
    if run.receipt("export"):
        return
    trained, record = run.receipt("train"), run.record()
    if not trained or not record:
        raise Refused(
            f"{run.path}: training has not finished, so there is nothing to export.",
            f"Finish it with: tuneline run {run.path}",
            id="not-trained",
        )
    checkpoint = run.checkpoints / trained["checkpoint"]
    if problem := manifest.damage(checkpoint):
        run.drop_receipt("train")
        raise CheckpointLost(
            f"{checkpoint} is damaged: {problem}.",
            f"Train the last steps again with: tuneline run {run.path}",
        )

    config = run.config()
    base = open_base(pinned(config))
    if base.fingerprint != record["model"]["fingerprint"]:
        raise Refused(
            f"model.base: {config.model.base or config.model.class_} has changed since training.",
            "Put back the model that the run was trained from.",
            id="changed-model",
        )

    atomic.clear_leftovers(run.path)
    try:
        weights = Saved(checkpoint).weights()
        export_model(config, base, weights, run.model, stop_ids=record["stop_ids"])
        run.write_receipt("export", {"files": manifest.describe(run.model)})
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise TunelineError(
            f"{run.model}: the model could not be written: {error.strerror}.",
            "Free some space and run the same command again. The trained checkpoint is untouched.",
            id="no-space-left",
        ) from error
    log.info("Exported %s", run.model)
