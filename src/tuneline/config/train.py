"""The `train` and `checkpoint` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tuneline.config.section import Section

Count = Annotated[int, Field(ge=1)]
Switch = Literal["auto"] | bool


class Train(Section):
    epochs: float = Field(default=1, gt=0)
    """Passes over the data."""
    steps: Count | None = None
    """Optimizer steps. If set, it decides instead of `epochs`."""
    batch_size: Count = 16
    """Examples per optimizer step, over all devices."""
    batch_tokens: Count | None = None
    """Instead of `batch_size`: fill each step up to this many tokens."""
    micro_tokens: Literal["auto"] | Count = "auto"
    """Tokens per forward pass: a matter of memory and speed. `auto`: from free memory."""
    activation_checkpointing: Switch = "auto"
    """Recompute activations in the backward pass. `auto`: when memory needs it."""
    learning_rate: float = Field(default=2e-5, ge=0)
    """The schedule's peak."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """The learning rate after warm-up. `wsd` holds it, then decays over the last fifth."""
    warmup: float = Field(default=0.03, ge=0)
    """Below 1 a fraction of the steps, else a number of steps."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Decoupled weight decay, on matrices only."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Clip the gradient to this norm. 0 turns clipping off."""
    optimizer: Literal["adamw", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"] = "adamw"
    """All but `adamw` come from bitsandbytes."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """`bf16` computes in bf16 over fp32 master weights. `auto`: bf16 where the hardware has it."""
    tuned: bool = True
    """Use the parts of the tuned path that match the plain one on this model."""
    compile: Switch = "auto"
    """Compile the model's layers. `auto`: when the run is long enough to repay it."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto`: CUDA, else MPS, else the CPU. A job that has GPUs uses the CPU only with `cpu`."""
    processes: Literal["auto"] | Count = "auto"
    """Processes per node. `auto`: one per GPU."""
    parallel: Literal["ddp", "fsdp", "zero2", "zero3"] = "ddp"
    """How several processes share the model."""
    deterministic: bool = False
    """Deterministic CUDA kernels, at some cost in speed."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Decides the data order, new weights and dropout."""
    validate_every: Count | None = None
    """Steps between validations. Unset: before the first step, after each epoch and at the end."""
    patience: Count | None = None
    """End the stage after this many validations in a row without a lower loss."""

    @model_validator(mode="after")
    def _whole_warmup_steps(self) -> Self:
        if self.warmup > 1 and not float(self.warmup).is_integer():
            raise ValueError(
                f"a warmup of {self.warmup} is neither a fraction nor a whole number of steps.\n"
                "Set train.warmup to a value such as 0.03 or 100."
            )
        return self


class Checkpoint(Section):
    every_minutes: float | None = Field(default=15, gt=0)
    """Save when this long has passed since the last save."""
    every_steps: Count | None = None
    """Also save after every so many steps."""
    keep: Count = 2
    """How many of the newest checkpoints stay."""
    background: Switch = "auto"
    """Write while training goes on. `auto`: when host memory can hold a copy of the state."""
