"""Run a command on the simulated device: python -m tests.simulated_cuda COMMAND [ARGUMENT ...]"""

import os
import sys

from tests import simulated_cuda

simulated_cuda.enable()
os.execvp(sys.argv[1], sys.argv[1:])
