"""Train once, with tuneline or with TRL, in this process. `speed.py` starts it with a JSON file."""

import json
import sys
import time
from pathlib import Path
from typing import Any

Steps = list[tuple[float, float]]  # Each step's loss and seconds.


def with_tuneline(job: dict[str, Any]) -> Steps:
    import tuneline

    folder = tuneline.run(tuneline.load_config(job["config"], job["settings"]))
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(line["loss"], line["seconds"]) for line in lines]


def with_trl(job: dict[str, Any]) -> Steps:
    """TRL gets tuneline's examples already tokenised, in the same order."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    seconds: list[float] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - self.began)

    settings, adapter = dict(job["settings"]), None
    at_once = settings.pop("at_once")
    model = AutoModelForCausalLM.from_pretrained(
        job["base"], dtype=torch.float32, attn_implementation=settings.pop("attention", None)
    )
    tokenizer = AutoTokenizer.from_pretrained(job["base"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if lora := job["lora"]:
        shape = {"r": lora["rank"], "lora_alpha": lora["alpha"], "target_modules": "all-linear"}
        adapter = LoraConfig(task_type="CAUSAL_LM", **shape)
    arguments = SFTConfig(
        output_dir=job["output"],
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=job["batch_size"] // at_once,
        train_sampling_strategy="sequential",
        max_steps=job["steps"],
        learning_rate=job["learning_rate"],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=job["precision"] == "bf16",
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=False,
        max_length=None,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    trainer = SFTTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_list(job["rows"]),
        processing_class=tokenizer,
        peft_config=adapter,
        callbacks=[Clock()],
    )
    trainer.train()
    trainer.save_model()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return list(zip(losses, seconds, strict=True))


def main(path: Path) -> None:
    job = json.loads(path.read_text())
    steps = {"tuneline": with_tuneline, "trl": with_trl}[job["trainer"]](job)
    import torch

    gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None
    path.write_text(json.dumps({"steps": steps, "gpu_bytes": gpu}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
