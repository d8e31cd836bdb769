"""From the `data` section to examples, counts and findings."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tuneline.config.data import Data
from tuneline.data import cache
from tuneline.data.examples import Examples, Part
from tuneline.errors import Finding


@dataclass(frozen=True)
class Prepared:
    train: Examples
    validation: Examples | None
    counts: dict[str, int]
    findings: list[Finding]
    stop_ids: list[int]
    highest_id: int
    sampled: bool


def _pairs(path: str, data: Data, tokenizer: Any, seq2seq: bool) -> Part:
    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    batch, eos = [], tokenizer.eos_token
    for line, text in enumerate(Path(path).read_text().splitlines(), 1):
        row = json.loads(text)
        prompt, answer = (row[data.columns.get(part, part)] for part in ("prompt", "completion"))
        if seq2seq:
            batch.append(cache.Encoded(encode(prompt + eos), [], encode(answer + eos), line=line))
            continue
        if data.chat and tokenizer.chat_template:
            prompt = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
            )
        else:
            prompt += data.separator.replace("{eos}", eos)
        head, tail = encode(prompt), encode(answer + eos)
        batch.append(cache.Encoded(head + tail, [(len(head), len(head + tail))], line=line))
    table = cache.build(None, [batch], lambda: {"sampled": False})
    return Part(table, np.arange(len(batch)), [Path(path).name])


def prepare(
    data: Data,
    tokenizer: Any,
    *,
    context_length: int | None,
    seq2seq: bool,
    seed: int,
    seconds: float | None = None,
) -> Prepared:
    part = _pairs(data.sources("train")[0].path, data, tokenizer, seq2seq)
    held = [_pairs(source.path, data, tokenizer, seq2seq) for source in data.sources("validation")]
    rows = len(part.positions)
    if isinstance(data.validation, float):
        count = max(1, round(data.validation * rows))
        held = [Part(part.table, part.positions[:count], part.names)]
        part = Part(part.table, part.positions[count:], part.names)
    train = Examples([part])
    counts = {
        "rows": rows,
        "examples": len(train),
        "tokens": int(train.lengths.sum()),
        "trained_tokens": int(train.column("trained").sum()),
        "dropped": 0,
        "truncated": 0,
    }
    validation = Examples(held) if held else None
    highest = part.table.facts["highest_id"]
    return Prepared(train, validation, counts, [], [tokenizer.eos_token_id], highest, False)
