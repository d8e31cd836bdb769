import os

import pytest


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """A PATH without Slurm. `tools(name=script)` puts stand-ins on it, which log their calls."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("SLURM_CONF", raising=False)

    def install(**scripts):
        for name, script in scripts.items():
            lines = ["#!/bin/bash", f"PATH={os.defpath}", f'echo {name} "$@" >> {folder}/calls']
            (folder / name).write_text("\n".join([*lines, script]))
            (folder / name).chmod(0o755)

    install.calls = lambda: (folder / "calls").read_text().splitlines()
    (folder / "calls").touch()
    return install
