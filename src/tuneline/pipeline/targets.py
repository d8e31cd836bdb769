"""From what a person names to `publish` or `evaluate` to run folders with their settings."""

from collections.abc import Sequence
from pathlib import Path

from tuneline.config.loading import load_config
from tuneline.config.schema import Config
from tuneline.config.sweep import cells
from tuneline.errors import ConfigError, Refused, TunelineError
from tuneline.pipeline import foreign
from tuneline.pipeline.adopt import Adoption, adopt, folder_for
from tuneline.pipeline.advance import shared_ids
from tuneline.pipeline.pending import Release
from tuneline.pipeline.release import LEASE, export_here
from tuneline.runs import atomic, lease
from tuneline.runs.folder import RunFolder, find_runs
from tuneline.slurm import profiles

LATER_SECTIONS = ("publish", "evaluate", "slurm")


def run_folders(path: Path) -> Path:
    """`path`, or the run folder that adopted it."""
    adopted = folder_for(path.absolute())
    return adopted if foreign.is_foreign(path) and RunFolder(adopted).exists() else path


def adopt_and_export(path: Path, how: Adoption) -> tuple[list[RunFolder], list[TunelineError]]:
    """On a cluster the export, which reads every weight, is left to a job."""
    runs, refusals = adopt(path, how)
    refusals += shared_ids([Release.of(run) for run in runs]).values()
    for run in runs:
        try:
            if not profiles.current(run.config().slurm):
                export_here(run)
        except TunelineError as error:
            refusals.append(error)
    return runs, refusals


def _retune(run: RunFolder, wanted: Config) -> RunFolder:
    if not run.exists():
        raise Refused(
            f"{run.path}: training has not started.", "Use `tuneline run` first.", id="not-trained"
        )
    later = {section: getattr(wanted, section) for section in LATER_SECTIONS}
    run.freeze(run.config().model_copy(update=later))
    return run


def runs_named(path: Path, how: Adoption) -> tuple[list[RunFolder], list[TunelineError]]:
    """A config's runs, the runs under a folder, or other trainers' output, adopted on the way."""
    own = [run for run in find_runs(path) if not run.receipt("adopt")]
    if path.is_dir() and not own and any(foreign.find_foreign(path)):
        return adopt(path, how)
    for override in how.overrides:
        if not override.startswith(LATER_SECTIONS):
            raise ConfigError(
                f"{override}: cannot change after training.",
                f"Only keys of {', '.join(LATER_SECTIONS)} can.",
            )
    if how.map or how.config or how.output:
        raise ConfigError(f"{path}: --map, --config and --output are for other trainers' output.")
    if not path.is_dir():
        configs = cells(load_config(path, how.overrides))
        return [_retune(RunFolder(config.folder), config) for config in configs], []
    if not (runs := list(find_runs(path))):
        return adopt(path, how)  # It says what a folder must hold.
    for run in runs:
        _retune(run, load_config(run.path, how.overrides))
        if how.clean and (facts := run.receipt("adopt")):
            run.write_receipt("adopt", facts | {"clean": True})
    return runs, []


def ready_to_publish(runs: Sequence[RunFolder], overwrite: bool) -> None:
    """Refuse what is plainly wrong before any run is touched."""
    from tuneline.hub.access import check_id
    from tuneline.pipeline.publish import prove_trained

    releases = [Release.of(run) for run in runs]
    for release in releases:
        if release.repo:
            check_id(release.repo)
        elif not release.config.publish.register_:
            raise ConfigError(
                f"{release.run.name}: no Hub id is set, and tuneline never guesses one.",
                "Add publish.repo=OWNER/NAME, or a pattern such as publish.repo='lab/{name}'.",
                id="hub-id",
            )
    for clash in shared_ids(releases).values():
        raise clash
    if len(runs) == 1:
        prove_trained(runs[0])
    for release in releases if overwrite else ():
        # Kept in the folder until the upload is done, which may be in a job, days from now.
        release.run.write_receipt("overwrite", {"repo": release.repo})


def ready_to_evaluate(runs: Sequence[RunFolder], afresh: bool) -> None:
    from tuneline.pipeline.publish import prove_trained
    from tuneline.preflight.evaluating import findings

    configs = [run.config() for run in runs]
    for config in configs:
        if not config.evaluate.wanted:
            raise ConfigError(
                f"{config.name}: nothing says what to evaluate.",
                "Add evaluate.tasks=gsm8k, or evaluate.command.",
            )
    if len(runs) == 1:
        prove_trained(runs[0])
    for config in {config.evaluate.model_dump_json(): config for config in configs}.values():
        Refused.raise_for(findings(config))
    for run in runs if afresh else ():
        with lease.hold(run.path, LEASE):
            run.write_receipt("afresh", {})
            for step in ("record", "evaluate", "fetch"):
                run.drop_receipt(step)
            atomic.discard(run.eval)
