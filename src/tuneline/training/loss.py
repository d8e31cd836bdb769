"""Cross-entropy through the output head in chunks, so that all the logits never exist at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**24, "mps": 2**25}


@dataclass(frozen=True)
class Squash:
    """What a model does to its head's output: cap * tanh(scale * x / cap), or with no cap."""

    scale: float = 1.0
    cap: float = 0.0

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits


def plain_loss(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss, and how many labels are the likeliest token."""
    loss = F.cross_entropy(logits.float(), labels, reduction="sum")
    return loss, (logits.argmax(-1) == labels).sum().float()


def loss_and_slope(raw: Tensor, labels: Tensor, squash: Squash) -> tuple[Tensor, Tensor, Tensor]:
    """`plain_loss` and its gradient in the head's output, from one softmax."""
    logits = squash(raw.float())
    top, guess = logits.max(-1, keepdim=True)
    slope = logits.softmax(-1)
    # The likeliest token's probability cannot underflow, as the label's can.
    normaliser = top - slope.gather(1, guess).log()
    loss = (normaliser - logits.gather(1, labels[:, None])).sum()
    slope.scatter_add_(1, labels[:, None], torch.full_like(top, -1.0))
    if squash.cap:
        slope *= 1 - (logits / squash.cap).square()
    if squash.scale != 1:
        slope *= squash.scale
    return loss, (guess[:, 0] == labels).sum().float(), slope.to(raw.dtype)


Kernel = Callable[[Tensor, Tensor, Squash], tuple[Tensor, Tensor, Tensor]]


def _chunks(hidden: Tensor, labels: Tensor, vocabulary: int) -> list[tuple[Tensor, Tensor]]:
    count = -(-len(labels) // max(128, CHUNK_LOGITS[hidden.device.type] // vocabulary))
    return list(zip(hidden.tensor_split(count), labels.tensor_split(count), strict=True))


class _LinearLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so none is kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        squash: Squash,
        kernel: Kernel,
    ) -> tuple[Tensor, Tensor]:
        loss, correct = (hidden.new_zeros((), dtype=torch.float32) for _ in range(2))
        d_hidden, d_weight, d_bias = [], None, None
        for rows, wanted in _chunks(hidden, labels, len(weight)):
            chunk_loss, chunk_correct, slope = kernel(F.linear(rows, weight, bias), wanted, squash)
            loss += chunk_loss
            correct += chunk_correct
            d_hidden.append(slope @ weight)
            if ctx.needs_input_grad[1]:
                d_weight = slope.T @ rows if d_weight is None else d_weight.addmm_(slope.T, rows)
            if ctx.needs_input_grad[2]:
                d_bias = slope.sum(0) if d_bias is None else d_bias + slope.sum(0)
        ctx.gradients = (torch.cat(d_hidden), d_weight, d_bias)
        ctx.mark_non_differentiable(correct)
        return loss, correct

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if g is None else g.mul_(d_loss) for g in gradients), None, None, None


def head_loss(
    head: torch.nn.Module,
    project: Callable[[Tensor], Tensor],
    hidden: Tensor,
    labels: Tensor,
    squash: Squash,
    kernel: Kernel,
) -> tuple[Tensor, Tensor]:
    """`plain_loss` of squash(project(hidden)), where `project` is the head's own forward."""
    if type(head).forward is torch.nn.Linear.forward and torch.is_grad_enabled():
        hidden = hidden.to(head.weight.dtype)
        return _LinearLoss.apply(hidden, head.weight, head.bias, labels, squash, kernel)

    def chunk_loss(rows: Tensor, wanted: Tensor) -> Tensor:
        return torch.stack(plain_loss(squash(project(rows).float()), wanted))

    chunks = _chunks(hidden, labels, head.out_features)
    loss, correct = torch.stack(
        [checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks]
    ).sum(0)
    return loss, correct.detach()
