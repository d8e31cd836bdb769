"""Wait for a lease whose holder is about to let go."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tuneline.runs import lease


@contextmanager
def hold_soon(folder: Path, name: str, seconds: float) -> Iterator[lease.Lease]:
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        while True:
            try:
                held = stack.enter_context(lease.hold(folder, name))
                break
            except lease.LeaseHeld:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.2)
        yield held
