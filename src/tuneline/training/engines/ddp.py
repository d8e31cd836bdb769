"""PyTorch's DDP: every rank holds the whole model, and the fp32 gradients are summed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tuneline.training import ranks
from tuneline.training.batches import Batch
from tuneline.training.engines import spread
from tuneline.training.engines.engine import Setup
from tuneline.training.engines.local import Local


class _Reach(torch.autograd.Function):
    """A backward pass through this reaches the tensors, and adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.count = len(tensors)
        return tensors[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count


class _Masters(nn.Module):
    """What DDP wraps. In bf16 the model's own gradients are gone before DDP could see them."""

    def __init__(self, masters: Iterable[Tensor]) -> None:
        super().__init__()
        self.held = nn.ParameterList(masters)

    def forward(self) -> Tensor:
        return _Reach.apply(*self.held)


class Ddp(Local):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._device = setup.device
        self._stored = spread.StoredBuffers(self.objective.model)
        self._used: set[str] = set()  # In this step, on this rank.
        self._awaited: set[str] = set()  # By DDP, in the step's last pass.
        for name in self.masters:
            parameter = self.objective.model.get_parameter(name)
            parameter.register_post_accumulate_grad_hook(partial(self._arrived, name))
        # Without find_unused_parameters DDP reorders its buckets after the first step. That changes
        # the order of the sums, and a resumed run would not end on the same bytes.
        self._ddp = DistributedDataParallel(
            _Masters(self.masters.values()),
            init_sync=False,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
        with self._summing():
            pass  # Makes the gradients views of the buckets, so that they never exist twice.

    def _arrived(self, name: str, working: Tensor) -> None:
        self._used.add(name)
        if name in self._awaited:
            self._awaited.remove(name)
            if working is not self.masters[name]:
                self._announce([name])

    @torch.enable_grad()
    def _announce(self, names: Iterable[str]) -> None:
        """Tell DDP that these gradients are complete. It sends each bucket as it fills."""
        masters = [self.masters[name] for name in names]
        for master in masters:
            if master.grad is None:
                master.grad = torch.zeros_like(master)
        if masters:
            _Reach.apply(*masters).backward()

    @contextmanager
    def _summing(self) -> Iterator[None]:
        self._ddp()
        self._awaited = set(self.masters)
        yield
        unreached, self._awaited = self._awaited, set()
        used = set(self._used)
        self._announce(unreached)
        self._used = used

    def accumulate(self, batch: Batch, scale: float, last: bool) -> Tensor:
        loss, sums = self.objective(batch, spread.averaged(scale))
        if last:
            with self._summing():
                loss.backward()
        else:
            loss.backward()
        return sums

    def update(self, learning_rate: float, clip: float) -> None:
        # As in one process, a weight that the step never used is not decayed.
        used = [float(name in self._used) for name in self.masters]
        users = ranks.total(torch.tensor(used, device=self._device))
        for master, count in zip(self.masters.values(), users, strict=True):
            if not count:
                master.grad = None
        super().update(learning_rate, clip)
        self._stored.follow_first()

    def discard(self) -> None:
        self._used.clear()
        self.optimizer.zero_grad(set_to_none=False)
