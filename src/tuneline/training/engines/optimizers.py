"""Build the optimizer, with its state made at once so that a checkpoint can be read into it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tuneline.config.train import Train

BITSANDBYTES = {
    "adamw_8bit": "AdamW8bit",
    "paged_adamw_8bit": "PagedAdamW8bit",
    "paged_adamw_32bit": "PagedAdamW32bit",
}


def groups(parameters: Mapping[str, Tensor], train: Train) -> list[dict[str, object]]:
    """Biases and norm weights do not decay."""
    matrices = [p for p in parameters.values() if p.ndim > 1]
    vectors = [p for p in parameters.values() if p.ndim <= 1]
    pairs = ((matrices, train.weight_decay), (vectors, 0.0))
    return [{"params": members, "weight_decay": decay} for members, decay in pairs if members]


def build(parameters: Mapping[str, Tensor], train: Train) -> torch.optim.Optimizer:
    if train.optimizer == "adamw":
        optimizer = torch.optim.AdamW(groups(parameters, train), fused=True)
        for p in parameters.values():
            optimizer.state[p] = {
                "step": torch.zeros((), device=p.device),
                "exp_avg": torch.zeros_like(p),
                "exp_avg_sq": torch.zeros_like(p),
            }
        return optimizer
    import bitsandbytes

    optimizer = getattr(bitsandbytes.optim, BITSANDBYTES[train.optimizer])(
        groups(parameters, train)
    )
    for group_index, group in enumerate(optimizer.param_groups):
        for index, p in enumerate(group["params"]):
            optimizer.init_state(group, p, group_index, index)
    return optimizer
