"""Store a run that 8-bit Adam paused: PYTHONPATH=OLD/src python -m tests.released.make_8bit

OLD is a checkout of commit 5e62d21, which kept the state of embeddings in 8 bits too. The model and
the data are those of format-1. The folder that this has made is never changed.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

HERE = Path(__file__).parent


def write_runs(work: Path, final: Path) -> None:
    import tuneline

    def config(name):
        settings = {"name": name, "train.optimizer": "adamw_8bit"}
        return tuneline.load_config(work / "tiny.yaml", settings)

    shutil.copytree(HERE / "format-1", work, ignore=shutil.ignore_patterns("runs"))
    tuneline.run(config("finished"))
    with patch("tuneline.training.worker.job_end", lambda: 0.0), suppress(tuneline.Paused):
        tuneline.run(config("paused"))
    shutil.copytree(work / "runs/paused", final / "paused")
    (final / "finished").mkdir()
    for name in ("metrics.jsonl", "model/model.safetensors"):
        shutil.copy(work / "runs/finished" / name, final / "finished")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, patch("socket.gethostname", lambda: "localhost"):
        os.environ.update(HF_HUB_OFFLINE="1", TUNELINE_CACHE=scratch)
        write_runs(Path(scratch, "work"), HERE / "format-1-adamw-8bit")
