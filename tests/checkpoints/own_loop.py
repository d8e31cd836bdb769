"""A training loop such as the library's users have, with dropout and three sources of chance."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tuneline import checkpoints


def seed(value):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, attention_dropout=0.2, **options).train()


@dataclass
class Loop:
    model: Any
    optimizer: Any
    scheduler: Any

    @classmethod
    def of(cls, model):
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        return cls(model, optimizer, schedule)

    def apply(self, loss):
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()

    def train(self, steps):
        losses = []
        for _ in range(steps):
            ids = torch.randint(3, 200, (2, 9)) + random.randrange(50) + np.random.randint(50)
            loss = self.model(input_ids=ids, labels=ids).loss
            self.apply(loss)
            losses.append(loss.item())
        return losses

    def save(self, folder, extra=None):
        parts = (self.model, self.optimizer, self.scheduler)
        checkpoints.save_training_checkpoint(folder, *parts, extra_training_state=extra)

    def load(self, folder):
        parts = (self.model, self.optimizer, self.scheduler)
        return checkpoints.load_training_checkpoint(folder, *parts)


def interrupted_and_not(make, folder, rank=0, before=2):
    """The losses of three steps after a save: by the saving loop, and by one that loads it."""
    seed(rank)
    first = make()
    first.train(before)
    first.save(folder, {"step": before, "rank": rank})
    expected = first.train(3)
    seed(99)
    second = make()
    assert second.load(folder) == {"step": before, "rank": rank}
    return second.train(3), expected
