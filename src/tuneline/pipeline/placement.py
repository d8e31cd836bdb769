"""Where a step runs: in this process, in a job, detached on the login node, or on a later pass."""

from dataclasses import dataclass
from typing import Literal

from tuneline.slurm.profile import Profile, Route

Place = Literal["here", "tunnel", "job", "detached", "later"]
TRANSFERS = ("publish", "fetch")


@dataclass(frozen=True)
class Site:
    profile: Profile | None = None  # None: not a cluster.
    in_job: bool = False
    assigned: str | None = None  # The step that this process was started for.
    hands_on: bool = False  # A person asked for all of it on this machine.
    time_to_spare: bool = False  # This job would outlast an upload.


@dataclass(frozen=True)
class Needs:
    route: Route = "direct"
    hub: bool = False  # For a short step: it sends a request to the Hub,
    database: bool = False  # or to a database server.


def _elsewhere(site: Site, profile: Profile) -> Place:
    return "job" if profile.submit_from_jobs or not site.in_job else "later"


def _transfer(site: Site, profile: Profile, route: Route) -> Place:
    ours = site.hands_on or site.assigned in TRANSFERS
    if not site.in_job:
        return "here" if ours else "detached" if route == "login" else "job"
    if route == "login":
        return "later"
    if route == "tunnel":
        # A training job would hold its GPUs for as long as the login node's link takes.
        return "tunnel" if ours else _elsewhere(site, profile)
    return "here" if ours or site.time_to_spare else _elsewhere(site, profile)


def place(step: str, site: Site, needs: Needs) -> Place:
    """`tunnel` is this process too, with the tunnel open."""
    profile = site.profile
    if profile is None or step == "clean":
        return "here"
    if step in TRANSFERS:
        return _transfer(site, profile, needs.route)
    if step in ("export", "evaluate"):
        return "here" if site.hands_on or site.assigned == step else _elsewhere(site, profile)
    if not site.in_job:
        return "here"
    if needs.database and profile.offline:
        return "later"  # The tunnel carries HTTP only.
    if needs.hub and needs.route != "direct":
        return "tunnel" if needs.route == "tunnel" else "later"
    return "here"
