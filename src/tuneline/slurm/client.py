"""Call Slurm's commands, with a deadline on each."""

import os
import shutil
import subprocess
from collections.abc import Mapping

from tuneline.errors import TunelineError

TIMEOUT_SECONDS = 25
# Variables with which a user's shell would filter or reformat the answers.
_FILTERS = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_")


class SlurmError(TunelineError):
    default_id = "slurm"

    @property
    def no_such_job(self) -> bool:
        return "Invalid job id" in self.message


def installed() -> bool:
    return shutil.which("sbatch") is not None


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
        raise SlurmError(
            f"{command[0]}: not found, so this machine has no Slurm.",
            "Log in to the cluster's login node, or use `tuneline run` here.",
            id="no-slurm",
        ) from None
    except subprocess.TimeoutExpired:
        raise SlurmError(
            f"{command[0]}: no answer in {TIMEOUT_SECONDS} s.", "Slurm is busy or down: try later."
        ) from None
    if answer.returncode:
        said = answer.stderr.strip() or answer.stdout.strip()
        raise SlurmError(said or f"{command[0]}: failed with exit code {answer.returncode}.")
    return answer


def setting(name: str) -> str | None:
    """One of the cluster's own settings, such as ClusterName."""
    for line in call("scontrol", "show", "config").stdout.splitlines():
        key, _, value = line.partition("=")
        if key.strip() == name:
            return value.strip()
    return None
