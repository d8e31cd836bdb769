"""Workspaces: folders with an expiry date, kept by a site's ws_* tools (hpc-workspace)."""

import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from tuneline.config.slurm import Slurm
from tuneline.errors import Refused
from tuneline.slurm import client, profiles

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workspace:
    name: str
    path: str
    days_left: float | None  # 0: expired.
    expires: str | None
    extensions: int | None
    filesystem: str | None

    def holds(self, path: str | Path) -> bool:
        return Path(path).expanduser().resolve().is_relative_to(Path(self.path).resolve())


def available() -> bool:
    return shutil.which("ws_list") is not None


def _tool(name: str, filesystem: str | None, *arguments: str) -> str:
    if not shutil.which(name):
        raise Refused(
            f"{name}: not found, so this machine has no workspaces.",
            "Log in to a cluster that has them, or use the site's scratch folder as output.",
            id="no-workspaces",
        )
    answer = client.call(name, *(["-F", filesystem] if filesystem else []), *arguments)
    if answer.stderr.strip():  # It says here if it has shortened the time.
        log.info("%s", answer.stderr.strip())
    return answer.stdout


def _usual() -> str | None:
    return profiles.identify(Slurm()).workspace_filesystem


def _days(remaining: str) -> float | None:
    parts = re.findall(r"(-?\d+) (day|hour|minute)", remaining)
    days = sum(int(count) / {"day": 1, "hour": 24, "minute": 1440}[unit] for count, unit in parts)
    return round(max(0, days), 2) if parts or "expired" in remaining else None


def parse(listing: str) -> list[Workspace]:
    found = []
    for block in re.split(r"(?mi)^id:", listing)[1:]:
        name, *lines = block.splitlines()
        facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
        extensions = facts.get("available extensions", "")
        if path := facts.get("workspace directory"):
            workspace = Workspace(
                name.strip(),
                path,
                _days(facts.get("remaining time", "")),
                facts.get("expiration date") or facts.get("expiration time"),
                int(extensions) if extensions.isdigit() else None,
                facts.get("filesystem name"),
            )
            found.append(workspace)
    return found


def listed(filesystem: str | None = None) -> list[Workspace]:
    return parse(_tool("ws_list", filesystem))


def _existing(name: str, filesystem: str | None) -> Workspace:
    known = listed(filesystem)
    found = [each for each in known if each.name == name]
    if not found:
        names = ", ".join(each.name for each in known) or "none"
        raise Refused(f"{name}: no such workspace.", f"You have: {names}.")
    if len(found) > 1:
        places = " and ".join(str(each.filesystem) for each in found)
        raise Refused(f"{name}: is on {places}.", "Choose one with --filesystem.")
    return found[0]


def allocate(name: str, days: int, filesystem: str | None, mail: str | None, remind: int) -> str:
    """Create the workspace, or find it if it exists. Returns its path."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
        raise Refused(f"{name!r} cannot name a workspace.", "Use letters, digits, - _ and dots.")
    reminder = ["-r", str(max(1, min(remind, days - 1))), "-m", mail] if mail else []
    if not mail:
        log.warning("No --mail, so nobody may warn you before the site deletes the workspace.")
    filesystem = filesystem or _usual()
    return _tool("ws_allocate", filesystem, *reminder, name, str(days)).strip()


def extend(name: str, days: int, filesystem: str | None) -> None:
    """ws_extend sets the time that is left, so a small number would shorten it."""
    found = _existing(name, filesystem)
    if found.days_left and days <= found.days_left:
        raise Refused(
            f"{name}: has {found.days_left:.0f} days left, and this would set that to {days}.",
            "Give the number of days from today, which must be larger.",
        )
    _tool("ws_extend", filesystem or found.filesystem or _usual(), name, str(days))


def release(name: str, filesystem: str | None, confirmed: bool) -> None:
    found = _existing(name, filesystem)
    if not confirmed:
        raise Refused(f"{name}: this deletes everything in {found.path}.", "To go on, add --yes.")
    _tool("ws_release", filesystem or found.filesystem or _usual(), "--name", name)
