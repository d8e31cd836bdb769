"""The `data` section."""

from typing import Literal

from pydantic import Field

from tuneline.config.section import Section


class Source(Section):
    path: str
    """File, glob, folder or Hub data set."""
    weight: float = Field(1, gt=0)
    """This source's share of a mix."""


class Fim(Section):
    rate: float = Field(0.5, ge=0, le=1)
    """Share of examples turned into fill-in-the-middle."""
    spm_rate: float = Field(0.5, ge=0, le=1)
    """Share of those in suffix-prefix-middle order."""


class Data(Section):
    train: str | Source | list[str | Source]
    """File, glob, folder, Hub data set, or a list of sources with weights."""
    validation: float | str | Source | list[str | Source] | None = None
    """A source, or a fraction of the training rows."""
    format: Literal["auto", "text", "prompt_completion", "chat", "alpaca", "sharegpt"] = "auto"
    """The shape of a row."""
    columns: dict[str, str] = {}
    """Your column for each part, as `{prompt: question, completion: answer}`."""
    chat: Literal["auto"] | bool = "auto"
    """Put pairs through the chat template. `auto`: if there is one."""
    separator: str = ""
    """Goes between a pair's halves when not chat. `{eos}` is the EOS token."""
    train_on: Literal["completion", "all", "last_turn"] = "completion"
    """Which tokens are targets."""
    max_length: int | None = Field(None, ge=2)
    """Longest example in tokens. Default: the model's context length."""
    overlong: Literal["drop", "truncate", "error"] | None = None
    """What to do with longer rows. Unset: drop them, but refuse past 10% of rows."""
    fim: Fim | None = None
    """Train text as fill-in-the-middle."""
    encoding: str = "utf-8"
    """Encoding of text files."""
