"""Run code on the simulated CUDA device without computing anything, to count its memory.

Each result is allocated but never written. The system lends such memory without providing it, so a
step of a 70B model is traced on a laptop.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

from tests.simulated_cuda.kernels import backward_scratch

aten = torch.ops.aten
# These only make or rearrange tensors, and touch no values.
_RUN_AS_THEY_ARE = ("empty", "_unsafe_view", "set_", "resize_", "record_stream", "squeeze_", "t_")
_CUDA = torch.DispatchKeySet(torch.DispatchKey.CUDA)


def _like(tensor: Tensor, device: Any) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _signature(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else value


class ShapesOnly(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._shapes: dict[Any, Any] = {}  # Every layer asks the same questions.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as an operator on the local shards.
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        values = tree_flatten((args, kwargs))[0]
        devices = [value.device if isinstance(value, Tensor) else value for value in values]
        on_cuda = any(
            isinstance(device, torch.device) and device.type == "cuda" for device in devices
        )
        subclassed = any(kind is not torch.nn.Parameter and kind is not Tensor for kind in types)
        if (
            not on_cuda
            or subclassed
            or op.is_view
            or name.startswith("empty")
            or name in _RUN_AS_THEY_ARE
        ):
            return op(*args, **kwargs)
        if op.namespace == "c10d":
            if "gather" in name or "scatter" in name:  # A fake process group would copy values.
                args = tree_map_only(Tensor, lambda tensor: tensor.new_empty(0), args)
            return op(*args, **kwargs)
        if op.namespace != "aten":  # An operator written in Python, whose temporaries count too.
            with self:
                return op.redispatch(_CUDA, *args, **kwargs)
        return self._results(op, args, kwargs, values)

    def _results(self, op: Any, args: Any, kwargs: Any, values: list[Any]) -> Any:
        if op._schema.is_mutable:
            return kwargs.get("out", args[0]) if op._schema.returns else None
        if op is aten._local_scalar_dense.default:
            return args[0].new_ones((), device="cpu").item()
        if op is aten._flash_attention_backward.default:
            q, k, v, query_ends = *args[1:4], args[6]
            results = tuple(map(torch.empty_like, (q, k, v)))
            backward_scratch(q, k, len(query_ends) - 1)
            return results
        device = torch.device(kwargs.get("device") or "cuda")
        key = (op, *kwargs, *map(_signature, values))
        if key not in self._shapes:
            args, kwargs = tree_map_only(Tensor, partial(_like, device="meta"), (args, kwargs))
            self._shapes[key] = op(
                *args, **kwargs | ({"device": "meta"} if "device" in kwargs else {})
            )
        results = tree_map_only(Tensor, partial(_like, device=device), self._shapes[key])
        return results.fill_(1) if device.type == "cpu" else results
