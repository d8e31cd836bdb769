"""From a model's name to a local folder, through the Hub's shared cache."""

import glob
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, RepoFile, constants, errors, get_cached_repo_tree

from tuneline.errors import Refused, TunelineError
from tuneline.hub import client, files
from tuneline.hub.files import Listed

log = logging.getLogger(__name__)

LOOKUP_SECONDS = 20
# A cache filled by other tools lacks small files that nothing reads, but never these.
ESSENTIAL = {"config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    commit: str | None


def listing(api: HfApi, name: str, commit: str) -> dict[str, Listed]:
    return _listed(api.list_repo_tree(name, revision=commit, recursive=True))


def _listed(entries: Iterable[object]) -> dict[str, Listed]:
    return {
        entry.path: Listed(entry.size, entry.blob_id, entry.lfs.sha256 if entry.lfs else None)
        for entry in entries
        if isinstance(entry, RepoFile)
    }


def _cached_listing(name: str, commit: str) -> dict[str, Listed]:
    try:
        return _listed(get_cached_repo_tree(name, revision=commit))
    except errors.CachedRepoTreeNotFoundError:
        return {}


def _cache_folder(name: str, commit: str) -> Path:
    repo = "--".join(["models", *name.split("/")])
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / repo / "snapshots" / commit


def _wanted(listed: Iterable[str], weights: bool) -> list[str]:
    return files.small_files(listed) + (files.weight_files(listed) if weights else [])


def _intact(path: Path, entry: Listed, hashes: bool = False) -> bool:
    return path.is_file() and (entry.matches(path) if hashes else path.stat().st_size == entry.size)


@contextmanager
def _named_errors(name: str, revision: str | None) -> Iterator[None]:
    login = "log in with `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError:
        raise Refused(
            f"{name}: the model is gated, and this login has no access to it.",
            f"Ask for access at {constants.ENDPOINT}/{name}, then {login}.",
            id="model-gated",
        ) from None
    except errors.RevisionNotFoundError:
        raise Refused(
            f"{name}: has no branch, tag or commit {revision}.",
            "Correct model.revision, or leave it out.",
            id="model-unknown",
        ) from None
    except (errors.RepositoryNotFoundError, errors.DisabledRepoError, errors.HFValidationError):
        raise Refused(
            f"{name}: there is no such folder, and no such model on the Hub.",
            f"Check the spelling. For a private model, {login}.",
            id="model-unknown",
        ) from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        raise Refused(
            f"{name}: the Hub did not hand the model over ({client.words_of(error)}).",
            f"Check the spelling and your token: {login}.",
            id="model-unknown",
        ) from None


def _from_folder(name: str, weights: bool) -> Snapshot | None:
    folder = Path(name)
    if not folder.is_dir():
        if os.path.isabs(name):
            raise Refused(f"{name}: no such folder.", "Check the path.", id="model-unknown")
        return None
    if weights and (damage := files.weights_damage(folder)):
        raise Refused(f"{name}: {damage}.", "Copy or save the model again.", id="truncated-weights")
    return Snapshot(folder, None)


def _from_cache(name: str, revision: str | None, weights: bool, why: str) -> Snapshot:
    fix = "Run `tuneline fetch CONFIG` where there is a network, with the same HF_HOME."

    def miss(what: str) -> Refused:
        return Refused(
            f"{name}: {what} not in the cache at {constants.HF_HUB_CACHE}, and {why}.",
            fix,
            id="offline-cache-miss",
        )

    try:
        found = HfApi().resolve_revision(name, revision=revision, local_files_only=True)
    except errors.RevisionResolutionError:
        raise miss(f"revision {revision} is" if revision else "the model is") from None
    folder = _cache_folder(name, found.resolved)
    present, listed = files.names_in(folder), _cached_listing(name, found.resolved)
    if not present:
        raise miss("the model is")
    if lacking := sorted(ESSENTIAL.intersection(listed).difference(present)):
        raise miss(f"{lacking[0]} is")
    if weights and not files.weight_files(present):
        raise miss("its weights are")
    damage = files.weights_damage(folder) if weights else None
    for file in _wanted(present, weights):
        if file in listed and not _intact(folder / file, listed[file]):
            size = (folder / file).stat().st_size
            damage = f"{file} has {size:,} bytes instead of {listed[file].size:,}"
    if damage:
        raise Refused(f"{name}: in {folder}, {damage}.", fix, id="truncated-weights")
    return Snapshot(folder, found.resolved)


def _look_up(
    api: HfApi, name: str, revision: str | None, hashes: bool
) -> tuple[str, dict[str, Listed]]:
    # Resolving also notes the branch in the cache, without which the name does not load offline.
    commit = api.resolve_revision(name, revision=revision).resolved
    known = {} if hashes else _cached_listing(name, commit)
    return commit, known or listing(api, name, commit)


def _from_hub(name: str, revision: str | None, *, weights: bool, hashes: bool) -> Snapshot:
    api = client.connect()
    look_up = partial(client.persist, partial(_look_up, api, name, revision, hashes), attempts=2)
    commit, listed = client.within(LOOKUP_SECONDS, look_up)
    folder, wanted = _cache_folder(name, commit), _wanted(listed, weights)
    if not wanted:
        raise Refused(
            f"{name}: the repo holds no transformers model.",
            "Name a repo with a config.json and safetensors weights.",
            id="model-unknown",
        )
    if missing := [file for file in wanted if not (folder / file).is_file()]:
        if files.weight_files(missing):
            log.info("Downloading %s (%.2f GB).", name, sum(listed[f].size for f in missing) / 1e9)
        patterns = [glob.escape(file) for file in missing]
        client.persist(
            lambda: api.snapshot_download(name, revision=commit, allow_patterns=patterns)
        )
    for file in wanted:
        if _intact(folder / file, listed[file], hashes):
            continue
        log.warning("%s: the cached %s is damaged. Fetching it again.", name, file)
        client.persist(
            partial(api.hf_hub_download, name, file, revision=commit, force_download=True)
        )
        if not _intact(folder / file, listed[file], hashes=True):
            raise TunelineError(
                f"{name}: {file} does not match the Hub's hash after a second download.",
                f"Check the disk and quota of {constants.HF_HUB_CACHE}, and any proxy.",
                id="truncated-weights",
            )
    return Snapshot(folder, commit)


def _snapshot(
    name: str, revision: str | None, *, download: bool, prove: bool, hashes: bool = False
) -> Snapshot:
    if local := _from_folder(name, prove):
        return local
    with _named_errors(name, revision):
        if client.offline():
            return _from_cache(name, revision, prove, "HF_HUB_OFFLINE is set")
        try:
            return _from_hub(name, revision, weights=download, hashes=hashes)
        except client.Unreachable as error:
            why = f"the Hub cannot be reached ({error.message.rstrip('.')})"
            snapshot = _from_cache(name, revision, prove, why)
            log.warning("%s: using the cached copy, as %s.", name, why)
            return snapshot


def resolve(name: str, revision: str | None = None, *, weights: bool = True) -> Snapshot:
    """The model's folder. Without `weights` they are not downloaded, but must be obtainable."""
    return _snapshot(name, revision, download=weights, prove=True)


def resolve_small(name: str, revision: str | None = None) -> Snapshot:
    """Config and tokenizer of a model whose weights will never be read."""
    return _snapshot(name, revision, download=False, prove=False)


def fetch(name: str, revision: str | None = None, *, weights: bool = True) -> Snapshot:
    """Make the model loadable offline, with every file checked against the Hub's hash."""
    return _snapshot(name, revision, download=weights, prove=weights, hashes=True)
