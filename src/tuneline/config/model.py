"""The `model` and `export` sections."""

import re
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from tuneline.config.section import Section


class Lora(Section):
    rank: int = Field(default=16, ge=1)
    """Rank of the adapter matrices."""
    alpha: float = Field(default=32, gt=0)
    """The adapter's output is scaled by alpha / rank."""
    dropout: float = Field(default=0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    targets: str | list[str] = "all-linear"
    """Modules to adapt: the ends of their names, or `all-linear` for all but the head."""
    bits: Literal[4] | None = None
    """4 holds the frozen layers as NF4, through bitsandbytes (QLoRA)."""
    merge: bool = True
    """Export merged weights; false exports the adapter."""


class Model(Section):
    base: str | None = None
    """Hub id or folder of a causal or seq2seq model."""
    revision: str | None = None
    """Branch, tag or commit. It is resolved to a commit at first start and kept."""
    init: Literal["pretrained", "random"] = "pretrained"
    """Start from the base's weights, or from scratch."""
    overrides: dict[str, Any] = {}
    """Fields of the model's own config to change."""
    class_: str | None = Field(default=None, alias="class")
    """Your own model class, as `my_model.py:MyModel`. It may import the files beside it."""
    weights: str | None = None
    """A state dict (.safetensors, .pt or .bin) or a folder of weights to start from."""
    allow_missing: bool | list[str] = False
    """Weights that the checkpoint may lack, which start at random: patterns, or true for any."""
    allow_unexpected: bool | list[str] = False
    """Keys of the checkpoint that may go unused: patterns, or true for any."""
    tokenizer: str | None = None
    """Hub id or folder of the tokenizer. Default: the base's."""
    chat_template: str | None = None
    """A .jinja file that replaces the tokenizer's template."""
    add_tokens: list[str] = []
    """Special tokens to add. The embeddings grow to hold them."""
    lora: Lora | None = None
    """Train a LoRA adapter instead of all weights."""
    trust_remote_code: bool = False
    """Allow Python code that comes with the model to run."""

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if not self.base and not (self.class_ and self.tokenizer):
            raise ValueError(
                "no model is named.\nSet model.base, or model.class with model.tokenizer."
            )
        if self.class_ and not re.fullmatch(r".+\.py:[^\W\d]\w*", self.class_):
            raise ValueError(
                f"{self.class_!r} names no class.\nWrite model.class as my_model.py:MyModel."
            )
        if self.weights and self.init == "random":
            raise ValueError(
                "both model.weights and `init: random` say where to start.\nRemove one of them."
            )
        keeps_adapter = self.lora and not self.lora.merge
        if keeps_adapter and (self.from_scratch or self.weights or self.class_ or self.overrides):
            raise ValueError(
                "an adapter is loaded onto model.base as published, and this run changes it "
                "(model.init, class, weights or overrides).\nSet model.lora.merge to true."
            )
        return self

    @property
    def from_scratch(self) -> bool:
        return self.init == "random" or not (self.base or self.weights)


class Export(Section):
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Type of the exported weights. `auto`: the base checkpoint's, and fp32 from scratch."""
    best: bool = False
    """Export the weights with the lowest validation loss instead of the last."""
