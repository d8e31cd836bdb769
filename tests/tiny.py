"""Tiny real models, a tokenizer and data, made on the spot."""

import json
import random
from pathlib import Path

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black", "rose": "red"}


def pairs(count, seed=0):
    """Prompt/completion rows of varied length that a tiny model can learn."""
    chance = random.Random(seed)
    rows = []
    for number in range(count):
        thing = chance.choice(sorted(COLOURS))
        prompt = f"Question {number}: {'please ' * chance.randrange(5)}what colour is the {thing}?"
        answer = f"The {thing} is {'very ' * chance.randrange(3)}{COLOURS[thing]}."
        rows.append({"prompt": prompt, "completion": answer})
    return rows


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def tokenizer(chat_template=CHATML):
    """Byte-level BPE. Ids 0, 1 and 2 are <|endoftext|> (pad), <|im_start|> and <|im_end|> (EOS)."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = (f"user\n{row['prompt']}\nassistant\n{row['completion']}" for row in pairs(100))
    bpe.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=chat_template,
    )


def save_model(folder, model_type="llama", chat_template=CHATML, **fields):
    """A two-layer model with random weights and its tokenizer, as a transformers folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    tokens = tokenizer(chat_template)
    sizes = {
        "vocab_size": len(tokens),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": 2,
    }
    config = AutoConfig.for_model(model_type, **sizes | fields)
    torch.manual_seed(0)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    auto.from_config(config).save_pretrained(folder)
    tokens.save_pretrained(folder)
    return Path(folder)
