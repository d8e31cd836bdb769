import subprocess
import sys
from pathlib import Path

import pytest

from tests import simulated_cuda

BENCHMARK = Path(__file__).parents[2] / "benchmarks/gpu_memory.py"


@pytest.mark.gpu
@pytest.mark.slow
def test_the_estimate_is_just_above_the_traced_peak_of_a_1b_model_with_a_shared_prompt():
    if not simulated_cuda.enabled():
        pytest.skip("tracing needs the simulated device")
    command = [sys.executable, BENCHMARK, "--case", "1b", "--prompt", "1500"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert 1 <= float(done.stdout.splitlines()[-1].split("|")[-2]) <= 1.25
