"""From fp32 to bf16 without losing small updates.

Most bases are published in bf16, so each weight starts exactly on a bf16 value, and rounding to the
nearest undoes every update of less than half a unit: most of a short fine-tune. Here each weight
rounds up at a threshold of its own, so that the updates survive on average. The thresholds are
fixed by position, and so a resumed run and the export get the same bits.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PERIOD = 2**16
_CACHED_ROWS = 4  # What a CPU rounds at once.


@cache
def _offsets(device: torch.device) -> Tensor:
    """Each value of the 16 bits that bf16 drops, once. numpy never changes this generator."""
    return torch.from_numpy(np.random.RandomState(0).permutation(_PERIOD)).to(device, torch.int32)


def round_into(lowered: Tensor, exact: Tensor) -> None:
    """Both are contiguous. A value that bf16 can hold stays as it is."""
    bits, result = exact.detach().view(-1).view(torch.int32), lowered.detach().view(-1)
    whole = len(bits) - len(bits) % _PERIOD
    stride = _CACHED_ROWS * _PERIOD if exact.is_cpu else max(whole, 1)
    edges = sorted({*range(0, whole, stride), whole, len(bits)})
    for start, stop in zip(edges, edges[1:], strict=False):
        offsets = _offsets(exact.device)[: stop - start]
        raised = bits[start:stop].view(-1, len(offsets)) + offsets
        result[start:stop].view(torch.int16).copy_(raised.bitwise_right_shift_(16).view(-1))


def rounded(exact: Tensor) -> Tensor:
    lowered = torch.empty(exact.shape, dtype=torch.bfloat16, device=exact.device)
    round_into(lowered, exact.contiguous())
    return lowered


@torch.library.custom_op("tuneline::product_onto", mutates_args=())
def product_onto(change: Tensor, inputs: Tensor, frozen: Tensor, turned: bool) -> Tensor:
    """change + inputs @ frozen.T, rounded once. A `turned` matrix is inputs by outputs.

    An operator of its own, because torch 2.11's compiler takes a GPU's addmm apart.
    """
    rows, onto = (t.reshape(-1, t.shape[-1]) for t in (inputs, change))
    return torch.addmm(onto, rows, frozen if turned else frozen.T).view(change.shape)


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, bool], output: Tensor) -> None:
    ctx.save_for_backward(inputs[2])
    ctx.turned = inputs[3]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (frozen,) = ctx.saved_tensors
    return gradient, gradient @ (frozen.T if ctx.turned else frozen), None, None


product_onto.register_fake(lambda change, *_: change.new_empty(change.shape))
product_onto.register_autograd(_backward, setup_context=_remember)
