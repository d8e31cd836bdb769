"""Measure a whole command from outside."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping

TUNELINE = [sys.executable, "-m", "tuneline"]
# Linux counts the parent's memory at the fork towards a child's peak, so a small process forks it.
_PARENT = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
os.write(int(sys.argv[1]), b"%d" % usage.ru_maxrss)
sys.exit(status != 0)
"""


class Failed(SystemExit):
    pass


def measured(command: list[str], environment: Mapping[str, str] | None = None) -> tuple[float, int]:
    """Seconds from start to exit, and the peak resident bytes."""
    with tempfile.TemporaryFile("w+") as log, tempfile.TemporaryFile() as peak:
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-S", "-c", _PARENT, str(peak.fileno()), *command],
            env={**os.environ, **(environment or {})},
            stdout=log,
            stderr=log,
            pass_fds=[peak.fileno()],
        )
        seconds = time.perf_counter() - began
        log.seek(0)
        peak.seek(0)
        if done.returncode:
            raise Failed(f"{shlex.join(command)} failed:\n{log.read()[-1500:]}")
        return seconds, int(peak.read()) * (1 if sys.platform == "darwin" else 1024)
