"""How many GPUs can share each layer of a model under vLLM."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tuneline.errors import Refused


@dataclass(frozen=True)
class Heads:
    attention: int
    key_value: int

    @classmethod
    def of(cls, model_config: Mapping[str, Any]) -> "Heads | None":
        fields = model_config.get("text_config") or model_config

        def first(*names: str) -> int | None:
            return next((fields[name] for name in names if isinstance(fields.get(name), int)), None)

        attention = first("num_attention_heads", "n_head", "n_heads", "num_heads")
        key_value = first("num_key_value_heads", "num_kv_heads", "n_head_kv")
        return cls(attention, key_value or attention) if attention else None

    def split_over(self, size: int) -> bool:
        # Key/value heads are shared out, or else copied evenly.
        return self.attention % size == 0 and 0 in (self.key_value % size, size % self.key_value)


def tensor_parallel(heads: Heads | None, gpus: int, asked: int | None = None) -> int:
    """The largest size that fits, or the one asked for. Unknown heads leave the choice to vLLM."""
    sizes = [n for n in range(1, max(gpus, 1) + 1) if n == 1 or (heads and heads.split_over(n))]
    if asked is None:
        return sizes[-1]
    fix = f"Use {' or '.join(map(str, sizes))}, or leave it out."
    if heads and not heads.split_over(asked):
        raise Refused(
            f"evaluate.tensor_parallel: {asked} does not divide the model's {heads.attention} "
            f"attention heads and {heads.key_value} key/value heads.",
            fix,
            id="tp-not-dividing-heads",
        )
    if asked > max(gpus, 1):
        raise Refused(
            f"evaluate.tensor_parallel: {asked} is more than the evaluation's {gpus} GPUs.",
            f"Raise evaluate.gpus. Otherwise: {fix}",
            id="tp-over-gpus",
        )
    return asked
