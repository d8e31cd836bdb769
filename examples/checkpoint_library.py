"""A training loop of your own that survives a kill, with tuneline.checkpoints.

    python examples/checkpoint_library.py --steps 4
    torchrun --standalone --nproc-per-node 2 examples/checkpoint_library.py --steps 8

Stop it at any moment, and the same command continues.
"""

import argparse
import os
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from tuneline import checkpoints

TEXTS = [
    "The harbour opens at six, and the first ferry leaves at seven.",
    "A red flag on the pier means that no boat may leave.",
    "Bicycles travel free on the lower deck.",
    "The last ferry returns at ten, except in winter.",
]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train on four sentences, with checkpoints.")
    parser.add_argument("--base", default="distilgpt2")
    parser.add_argument("--output", type=Path, default=Path("runs/own-loop"))
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args(arguments)

    rank = int(os.environ.get("RANK", 0))
    torch.manual_seed(rank)
    tokenizer = AutoTokenizer.from_pretrained(options.base)
    auto_class = checkpoints.get_auto_model_class("causal-language-modeling")
    model = auto_class.from_pretrained(options.base, dtype=torch.float32).train()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    state, done = options.output / "state", 0
    with suppress(FileNotFoundError):
        done = checkpoints.load_training_checkpoint(state, model, optimizer, scheduler)["step"]

    for step in range(done + 1, options.steps + 1):
        ids = tokenizer(TEXTS[torch.randint(len(TEXTS), ())], return_tensors="pt").input_ids
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
        if step % 2 == 0:
            checkpoints.save_training_checkpoint(state, model, optimizer, scheduler, {"step": step})

    with checkpoints.get_temporary_folder_and_move(options.output / "model") as folder:
        checkpoints.save_model_only(folder, model)
        checkpoints.save_tokenizer_only(folder, tokenizer)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
