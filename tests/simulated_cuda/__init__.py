"""A simulated CUDA device, on which the `gpu` tests run where there is no GPU.

`enable()` makes `device="cuda"` work in a CPU-only build of torch, in this process and in all that
it starts. The numbers are real, because the CPU's kernels compute them. To run any command on it:

    python -m tests.simulated_cuda tuneline run tiny.yaml

SIMULATED_GPUS is the number of devices, and is 1 unless set.

The device shows tensors on the wrong device, operations that make the host wait, the bytes that
tensors take, and what happens when they run out. It cannot show anything of the real kernels, of
Triton or NCCL, of races between streams, of fragmentation or of speed. Flash attention is a plain
reference, NCCL is gloo, and compiled graphs are traced and then run without generating code.
"""

import ctypes
import hashlib
import importlib.machinery
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARY = "SIMULATED_CUDA_LIBRARY"  # The variable through which child processes get the device.


def _torch_folder():
    return Path(importlib.machinery.PathFinder.find_spec("torch").origin).parent


def possible():
    """A build of torch with CUDA has a device of that name already."""
    return sys.platform == "linux" and not (_torch_folder() / "lib/libc10_cuda.so").exists()


def enabled():
    return LIBRARY in os.environ


def _build():
    """Compile device.cpp, once for each version of it and of torch."""
    torch, source = _torch_folder(), HERE / "device.cpp"
    inputs = source.read_bytes() + (torch / "version.py").read_bytes() + bytes(torch)
    library = HERE.parents[1] / "build" / f"cuda-{hashlib.sha256(inputs).hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        compile = ["g++", "-std=c++20", "-w", "-shared", "-fPIC", f"-I{torch}/include", source]
        link = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run([*compile, *link, "-o", partial], check=True)
        partial.rename(library)
    return library


def enable():
    """Call this before torch is imported."""
    if enabled():
        return
    assert "torch" not in sys.modules, "The simulated device must be enabled before torch loads."
    os.environ[LIBRARY] = str(_build())
    paths = [str(HERE / "site"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    watch_imports()


@contextmanager
def _importing_torch():
    library = ctypes.CDLL(os.environ[LIBRARY])  # torch looks for a CUDA device while it loads.
    yield
    from tests.simulated_cuda import runtime

    runtime.install(library)


@contextmanager
def _importing_bitsandbytes():
    """Seeing no GPU, it registers its kernels that are written in torch and run on any device."""
    import torch

    available, torch.cuda.is_available = torch.cuda.is_available, lambda: False
    yield
    torch.cuda.is_available = available


class _ImportWatcher:
    """Wrap the import of some packages, so that a process that needs none of them stays quick."""

    AROUND = (("torch", _importing_torch), ("bitsandbytes", _importing_bitsandbytes))

    def find_spec(self, name, path=None, target=None):
        around = dict(self.AROUND).get(name)
        if spec := around and importlib.machinery.PathFinder.find_spec(name):
            spec.loader.exec_module = around()(spec.loader.exec_module)
        return spec


def watch_imports():
    sys.meta_path.insert(0, _ImportWatcher())
