"""Keep the caches of a cluster's jobs out of $HOME, which is small."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from tuneline.config.schema import Config
from tuneline.config.slurm import Slurm
from tuneline.slurm import profiles
from tuneline.slurm.profile import Profile

FOLDERS = {
    "HF_HOME": "huggingface",
    "TUNELINE_CACHE": "tuneline",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TORCH_EXTENSIONS_DIR": "torch-extensions",
    "CUDA_CACHE_PATH": "cuda",
    "PIP_CACHE_DIR": "pip",
    "VLLM_CACHE_ROOT": "vllm",
}


def in_home(path: str | Path) -> bool:
    return Path(path).expanduser().resolve().is_relative_to(Path.home().resolve())


def default_hf_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "huggingface"


def _root(settings: Slurm, profile: Profile, output: Path) -> Path:
    site = os.path.expanduser(os.path.expandvars(profile.caches or ""))
    return Path(settings.caches or (site if site and "$" not in site else output / ".cache"))


def variables(
    settings: Slurm, profile: Profile, output: Path, models: Iterable[str | None] = ()
) -> dict[str, str]:
    """Where each cache goes. One that the user has placed stays there.

    So does the Hugging Face cache if it already holds one of `models`, or is not in $HOME.
    """
    root = _root(settings, profile, output)
    places = {} if in_home(root) else {name: str(root / leaf) for name, leaf in FOLDERS.items()}
    held = (default_hf_home() / "hub" / f"models--{m.replace('/', '--')}" for m in models if m)
    placed = os.environ.get("HF_HUB_CACHE") or not in_home(default_hf_home())
    if placed or any(map(os.path.isdir, held)):
        places.pop("HF_HOME", None)
    return places | {name: os.environ[name] for name in FOLDERS if os.environ.get(name)}


def login(places: Mapping[str, str]) -> dict[str, str]:
    """The Hub's login is a file in HF_HOME, and must still be found when that moves."""
    moves = "HF_HOME" in places and not any(map(os.environ.get, ("HF_HOME", "HF_TOKEN_PATH")))
    return {"HF_TOKEN_PATH": str(default_hf_home() / "token")} if moves else {}


def adopt(places: Mapping[str, str]) -> None:
    """Use these caches in this process too. Hugging Face's libraries read them when imported."""
    os.environ.update({**login(places), **places})


def for_config(config: Config, profile: Profile) -> dict[str, str]:
    # A sweep's cells share the caches of the sweep.
    output = Path(config.output).parent if config.swept else Path(config.output)
    return variables(config.slurm, profile, output, [config.model.base, config.model.tokenizer])


def for_command(settings: Slurm, profile: Profile, output: Path) -> dict[str, str]:
    """tuneline cannot know which models a command reads, so any in the old cache keep it there."""
    held = (default_hf_home() / "hub").glob("models--*")
    return variables(settings, profile, output, (path.name[len("models--") :] for path in held))


def adopt_on_cluster(config: Config) -> None:
    """On a cluster, fetch into and read from the caches that this config's jobs will use."""
    if profile := profiles.current(config.slurm):
        adopt(for_config(config, profile))
