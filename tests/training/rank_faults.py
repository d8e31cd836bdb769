"""What befalls the launcher's ranks. It runs in each as it starts, as sitecustomize.

$RANK_FAULTS is a folder with plan.json: {"RANK:STEP": action}. Each action happens once.
"""

import json
import os
import signal
import time
from pathlib import Path


def act(action, folder):
    if action == "run out of memory":
        raise MemoryError
    if action == "raise":
        raise ValueError("the real cause")
    if action == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    (folder / "waiting").touch()
    while action == "hang" or not (folder / "go").exists():
        time.sleep(0.05)


def install(folder, rank):
    from tuneline.training import steps

    (folder / f"{os.getpid()}.pid").touch()
    plan, seed = json.loads((folder / "plan.json").read_text()), steps.seed

    def seed_and_act(run_seed, step):
        seed(run_seed, step)
        key = f"{rank}:{step}"
        if key in plan and not (folder / key).exists():
            (folder / key).touch()
            act(plan[key], folder)

    steps.seed = seed_and_act


if "RANK" in os.environ and "RANK_FAULTS" in os.environ:
    install(Path(os.environ["RANK_FAULTS"]), os.environ["RANK"])
