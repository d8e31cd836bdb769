"""See through what DDP, FSDP, DeepSpeed and torch.compile put around a model and its tensors."""

import math
import re
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from tuneline.checkpoints.pieces import Piece

_WRAPPER_NAMES = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def _is(model: object, module: str, name: str) -> bool:
    """Nothing is an instance of a class that nobody has imported."""
    return module in sys.modules and isinstance(model, getattr(sys.modules[module], name))


def is_deepspeed(model: object) -> bool:
    return _is(model, "deepspeed.runtime.engine", "DeepSpeedEngine")


def is_flat_fsdp(model: object) -> bool:
    """The first FSDP, which flattens parameters. FSDP2 holds them as DTensors."""
    return _is(model, "torch.distributed.fsdp", "FullyShardedDataParallel")


def gathered(flat_fsdp: Any) -> AbstractContextManager[None]:
    """In this context the first FSDP's state dicts hold whole tensors, on the host."""
    from torch.distributed.fsdp import FullStateDictConfig, StateDictType

    on_host = FullStateDictConfig(offload_to_cpu=next(flat_fsdp.parameters()).is_cuda)
    return flat_fsdp.state_dict_type(flat_fsdp, StateDictType.FULL_STATE_DICT, on_host)


def layers_of(model: nn.Module) -> list[Any]:
    """The model's wrappers from the outside in, and then the model itself."""
    parallel = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    if _is(model, "torch._dynamo.eval_frame", "OptimizedModule"):
        return [model, *layers_of(model._orig_mod)]
    if parallel or is_deepspeed(model) or is_flat_fsdp(model):
        return [model, *layers_of(model.module)]
    return [model]


def plain_name(name: str) -> str:
    return _WRAPPER_NAMES.sub("", name)


def first_element(tensor: Tensor) -> int | None:
    """Where this rank's part starts in the flat whole. None unless the part is whole rows."""
    if not isinstance(tensor, DTensor):
        return 0
    first, rows = 0, tensor.shape[0] if tensor.ndim else 1
    for dimension, placement in enumerate(tensor.placements):
        if type(placement) is Shard and placement.dim == 0:
            each = math.ceil(rows / tensor.device_mesh.size(dimension))
            before = min(rows, each * tensor.device_mesh.get_local_rank(dimension))
            first, rows = first + before, min(each, rows - before)
        elif not placement.is_replicate():
            return None
    return first * math.prod(tensor.shape[1:])


def local_part(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def piece_of(name: str, tensor: Tensor) -> Piece:
    """This rank's part of a plain or sharded tensor: a live view if it is contiguous rows."""
    start = first_element(tensor)
    if start is None:
        return Piece.of(name, tensor.full_tensor().cpu().contiguous())
    return Piece(name, tuple(tensor.shape), start, local_part(tensor).reshape(-1))
