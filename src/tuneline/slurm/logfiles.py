"""Find the logs of jobs, and read a run's logs as one."""

import getpass
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from tuneline.runs.folder import RunFolder
from tuneline.slurm import client
from tuneline.slurm.queries import Job

POLL_SECONDS = 0.5
ASK_SECONDS = 10  # Between questions to the scheduler while a log is quiet.
_OUTPUT = re.compile(r"""(?:^|\s)(?:--(?:output|error)[= ]|-[oe] ?)("[^"]*"|'[^']*'|\S+)""")


def tail(path: Path, size: int = 16384) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - size))
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""


def _patterns(job: Job) -> tuple[list[str], str, str]:
    """The job's log patterns, its working directory and its own number."""
    with suppress(client.SlurmError):
        shown = client.call("scontrol", "show", "job", job.id).stdout
        patterns = re.findall(r"^ +Std(?:Err|Out)=(.+)$", shown, re.MULTILINE)
        if patterns and (named := re.match(r"JobId=(\d+)", shown)):
            return patterns, "/", named[1]
    # Accounting keeps no log path, so it is read from the command line and the script.
    fields = ("--noheader", "--parsable2", "--allocations", "--format=JobIDRaw,WorkDir,SubmitLine")
    number, folder, line = client.call("sacct", *fields, f"--jobs={job.id}").stdout.split("|", 2)
    patterns = _OUTPUT.findall(line)
    words = line.split()
    for script in (Path(folder, " ".join(words[start:])) for start in range(1, len(words))):
        if not patterns and os.path.isfile(script):
            with script.open(errors="replace") as file:
                directives = re.findall(r"^#SBATCH(.*)$", file.read(65536), re.MULTILINE)
            patterns = _OUTPUT.findall(" ".join(directives))
    default = "slurm-%A_%a.out" if "_" in job.id else "slurm-%j.out"
    return [pattern.strip("\"'") for pattern in patterns] or [default], folder, number


def locate(job: Job) -> Path | None:
    """Any job's log: the one with its errors, if it has two."""
    try:
        patterns, folder, number = _patterns(job)
    except (client.SlurmError, ValueError, OSError):
        return None
    array, _, task = job.id.partition("_")
    values = {"%": "%", "j": number, "A": array, "a": task, "x": job.name, "u": getpass.getuser()}

    def fill(match: re.Match[str]) -> str:
        return values.get(match[2], match[0]).zfill(int(match[1] or 0))

    filled = [Path(folder, re.sub(r"%(\d?)([%jAaxu])", fill, pattern)) for pattern in patterns]
    paths = sorted([*filled, *map(Path, patterns)], key=lambda path: ".err" not in path.name)
    return next((path for path in paths if os.path.isfile(path) and path.stat().st_size), filled[0])


def _in_order(run: RunFolder) -> list[Path]:
    """Job ids grow with time, and so do the tasks of one chain in an array."""

    def position(path: Path) -> tuple[list[int], str]:
        numbers = re.fullmatch(r"job-(\d+)(?:_(\d+))?\.log", path.name)
        return list(map(int, numbers.groups("0"))) if numbers else [2**63], path.name

    return sorted(run.logs.glob("[!.]*.log"), key=position)


def read(run: RunFolder, more_to_come: Callable[[], bool]) -> Iterator[bytes]:
    """Every log of the run in order, then what is added, for as long as `more_to_come()`."""
    done: dict[Path, int] = {}
    last, ask_at, final = None, 0.0, False
    while True:
        for path in _in_order(run):
            with suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(done.get(path, 0))
                while block := file.read(1 << 20):
                    if path != last:
                        yield f"==> {path.name} <==\n".encode()
                    yield block
                    last, done[path] = path, file.tell()
        if final:
            return
        if time.monotonic() >= ask_at:
            final, ask_at = not more_to_come(), time.monotonic() + ASK_SECONDS
        if not final:
            time.sleep(POLL_SECONDS)
