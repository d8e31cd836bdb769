"""Call Slurm's commands, with a deadline on each."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from tuneline.errors import TunelineError

TIMEOUT_SECONDS = 25
# Variables with which a user's shell would filter or reformat the answers.
_FILTERS = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_")
_CONFIG_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JOB_ID")
_CONFIG_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf", "/usr/local/etc")


class SlurmError(TunelineError):
    default_id = "slurm"

    @property
    def no_such_job(self) -> bool:
        return "Invalid job id" in self.message


def configured() -> bool:
    """Whether this machine is part of a cluster, judged without a call to Slurm."""
    sbatch = shutil.which("sbatch")
    if not sbatch:
        return False
    folders = (*_CONFIG_FOLDERS, Path(sbatch).resolve().parent.parent / "etc")
    return any(map(os.environ.get, _CONFIG_VARIABLES)) or any(
        os.path.exists(Path(folder, "slurm.conf")) for folder in folders
    )


def _not_found(program: str) -> SlurmError:
    return SlurmError(
        f"{program}: not found, so this machine has no Slurm.",
        "Log in to the cluster's login node, or use `tuneline run` here.",
        id="no-slurm",
    )


def become(*command: str) -> NoReturn:
    """Hand this process, with its terminal, over to the command."""
    try:
        os.execvp(command[0], command)
    except FileNotFoundError:
        raise _not_found(command[0]) from None


def call(
    *command: str, stdin: str = "", environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Times come back as epoch seconds. Any failure is a SlurmError in Slurm's own words."""
    inherited = os.environ if environment is None else environment
    variables = {name: value for name, value in inherited.items() if not name.startswith(_FILTERS)}
    if command[0] != "sbatch":  # It hands its environment on to the job.
        variables["SLURM_TIME_FORMAT"] = "%s"
    try:
        answer = subprocess.run(
            command,
            input=stdin,
            env=variables,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise _not_found(command[0]) from None
    except subprocess.TimeoutExpired:
        raise SlurmError(
            f"{command[0]}: no answer in {TIMEOUT_SECONDS} s.", "Slurm is busy or down: try later."
        ) from None
    if answer.returncode:
        said = answer.stderr.strip() or answer.stdout.strip()
        raise SlurmError(said or f"{command[0]}: failed with exit code {answer.returncode}.")
    return answer


def settings() -> dict[str, str]:
    """The cluster's own settings, such as ClusterName."""
    lines = call("scontrol", "show", "config").stdout.splitlines()
    return {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}
