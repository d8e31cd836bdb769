"""Python runs this at its start when this folder is on PYTHONPATH, so that ranks get the device."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))
from tests import simulated_cuda

del sys.path[0]
if simulated_cuda.enabled():
    simulated_cuda.watch_imports()
