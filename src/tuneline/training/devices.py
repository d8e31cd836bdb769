"""Find out what this machine has, and set the process up to use it well."""

import ctypes
import gc
import os
import platform

import psutil
import torch

from tuneline.config.train import Train
from tuneline.errors import TunelineError
from tuneline.runs.hardware import Hardware

# oneDNN keeps code and buffers for each shape of product, and every pack brings new shapes: by
# default a gigabyte piles up. 300 serve a pack of 8,192 tokens. It reads these at its first use.
for _name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_name, "300")


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads() -> int:
    """OMP_NUM_THREADS, else the CPUs that the process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(asked) if asked.isdigit() and int(asked) else usable_cpus()


def available(device: str) -> bool:
    return {"cuda": torch.cuda.is_available, "mps": torch.mps.is_available}.get(
        device, lambda: True
    )()


def _host_memory() -> int:
    """What is free, within the limit of a container or a Slurm job."""
    limits = [psutil.virtual_memory().available]
    if per_node := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        limits.append(per_node << 20)
    try:
        with open("/sys/fs/cgroup/memory.max") as limit:
            limits.append(int(limit.read()))
    except (OSError, ValueError):
        pass  # No control group, or no limit on it.
    return min(limits)


def _cpu_has_bf16() -> bool:
    # oneDNN also takes bf16 on older AVX-512 CPUs, but emulates it there, slower than fp32.
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def detect(train: Train) -> Hardware:
    """A device that is asked for but absent comes back with no GPUs; `check` reports it."""
    device: str = train.device
    if device == "auto":
        device = next(filter(available, ("cuda", "mps", "cpu")))
    gpus, memory, bf16 = 0, None, device == "cpu" and _cpu_has_bf16()
    if device == "cuda" and available(device):
        # The total, because asking what is free would open a context on a GPU of another rank.
        properties = torch.cuda.get_device_properties(0)
        gpus, memory, bf16 = (
            torch.cuda.device_count(),
            properties.total_memory,
            properties.major >= 8,
        )
    elif device == "mps" and available(device):
        gpus, memory = 1, torch.mps.recommended_max_memory()
    return Hardware(device, bf16, threads(), gpus, memory, _host_memory())


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, to be faulted in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def _trim_heap() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class HeapWatch:
    """Kept memory splits into holes over many steps. Give them back when they grow too many."""

    MOST_GROWTH = 1.15

    def __init__(self) -> None:
        self._needed = 0  # The most that one step has left resident in a heap without old holes.
        self._fresh = True
        self._largest = 0

    def after_step(self, largest_pack: int) -> None:
        resident = psutil.Process().memory_info().rss
        if self._fresh or largest_pack > self._largest:  # A larger pack's growth is no hole.
            self._largest = max(self._largest, largest_pack)
            self._needed, self._fresh = max(self._needed, resident), False
        elif resident > self.MOST_GROWTH * self._needed:
            _trim_heap()
            self._fresh = True


def release_memory() -> None:
    """Give back what training has let go, so that what follows does not come on top of it."""
    gc.collect()  # The layers' replaced forwards form cycles with their model.
    torch.cuda.empty_cache()
    _trim_heap()


def claim(train: Train, hardware: Hardware) -> torch.device:
    """This rank's device, with threads, allocator and kernels set for training."""
    torch.set_num_threads(threads())
    if hardware.device == "cpu":
        keep_freed_memory()
    if hardware.device != "cuda":
        return torch.device(hardware.device)
    if train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )


def too_little_memory(on_cuda: bool) -> TunelineError:
    return TunelineError(
        f"Out of {'GPU ' * on_cuda}memory, and smaller packs cannot help.",
        "Lower data.max_length, train an adapter with model.lora, or shard the model "
        "over more devices with train.parallel: fsdp.",
        id="cuda-oom" if on_cuda else "host-oom",
    )
