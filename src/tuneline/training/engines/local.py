"""The whole model on one device: bf16 working weights over fp32 masters, or fp32 alone."""

from functools import partial

import torch
from torch import Tensor, nn

from tuneline.checkpoints.pieces import Piece
from tuneline.config.train import Train
from tuneline.models.load import load_model
from tuneline.models.rounding import round_into, rounded
from tuneline.training.batches import Batch
from tuneline.training.engines import optimizers
from tuneline.training.engines.engine import Setup
from tuneline.training.objective import Objective

# A CPU adds mixed types through an fp32 copy. In slices of this many values it stays in cache.
_SLICE = 2**19


def _hand_over(master: Tensor, room: Tensor | None, working: Tensor) -> None:
    """Sum gradients in fp32: bf16 would lose the small ones among the large."""
    gradient, working.grad = working.grad, None
    if master.grad is None:
        master.grad = gradient.float().contiguous() if room is None else room.copy_(gradient)
    elif master.is_cpu:
        sums, parts = master.grad.view(-1).split(_SLICE), gradient.reshape(-1).split(_SLICE)
        torch._foreach_add_(sums, parts)
    else:
        master.grad += gradient


def _norm(gradients: list[Tensor]) -> float:
    if not gradients or not gradients[0].is_cpu:
        return float(torch.nn.utils.get_total_norm(gradients))
    # On a CPU, a dot product in slices is both faster and more exact than vector_norm.
    parts = [part for g in gradients for part in g.reshape(-1).split(_SLICE)]
    return float(torch.stack([part @ part for part in parts]).double().sum().sqrt())


class Local:
    def __init__(self, setup: Setup) -> None:
        model = load_model(setup.config, setup.base, frozen_dtype=setup.dtype)
        self.objective = Objective(model.to(setup.device), setup.tuning)
        self.masters: dict[str, Tensor] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._counts: list[tuple[dict[str, object], str, Tensor]] = []
        strict = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            parameter.data = parameter.data.contiguous()
            self.masters[name] = parameter
            if setup.dtype != torch.float32 and not any(part in name for part in strict):
                master = self.masters[name] = nn.Parameter(parameter.data)
                parameter.data = rounded(master)
                # Allocated in each step, the sums would lie among activations and split the heap.
                room = torch.empty_like(master.data) if master.is_cpu else None
                parameter.register_post_accumulate_grad_hook(partial(_hand_over, master, room))
                self._copies.append((parameter, master))

    def parameters_held(self) -> int:
        return sum(parameter.numel() for parameter in self.objective.parameters())

    def start_stage(self, train: Train) -> None:
        self.__dict__.pop("optimizer", None)  # Frees the last stage's state before making more.
        self.optimizer = optimizers.build(self.masters, train)

    def accumulate(self, batch: Batch, scale: float, last: bool) -> Tensor:
        loss, sums = self.objective(batch, scale)
        loss.backward()
        return sums

    def evaluate(self, batch: Batch) -> Tensor:
        return self.objective(batch, 1.0)[1]

    def _gradients(self) -> list[Tensor]:
        return [master.grad for master in self.masters.values() if master.grad is not None]

    def gradient_norm(self) -> float:
        return _norm(self._gradients())

    def update(self, learning_rate: float, clip: float) -> None:
        if clip < 1:
            torch._foreach_mul_(self._gradients(), clip)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.discard()
        self._refresh()

    def discard(self) -> None:
        self.optimizer.zero_grad()
        self.objective.zero_grad()

    def _refresh(self) -> None:
        for working, master in self._copies:
            round_into(working, master)

    def pieces(self, optimizer: bool) -> list[Piece]:
        model = self.objective.model
        stored = model.state_dict().keys()
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in stored}
        found = [Piece.of(f"weights/{name}", t) for name, t in (self.masters | buffers).items()]
        self._counts = []
        for name, master in self.masters.items() if optimizer else ():
            state = self.optimizer.state[master]
            for key, value in state.items():
                if not torch.is_tensor(value):  # bitsandbytes counts steps in a Python int.
                    value = torch.tensor(float(value))
                    self._counts.append((state, key, value))
                found.append(Piece.of(f"optimizer/{name}/{key}", value))
        return found

    def loaded(self) -> None:
        for state, key, value in self._counts:
            state[key] = int(value)
        self._refresh()
