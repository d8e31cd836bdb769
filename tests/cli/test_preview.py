"""`tuneline preview`, as a user runs it."""

import json

import pytest

from tests import tiny
from tuneline.cli.main import execute


@pytest.fixture
def preview(capsys):
    def run(*arguments, code=0):
        assert execute(["preview", *map(str, arguments)]) == code
        return capsys.readouterr()

    return run


def test_json_is_a_line_per_example_in_file_order(preview, write_config):
    lines = map(json.loads, preview(write_config(), "--rows", "all", "--json").out.splitlines())
    tokenizer = tiny.tokenizer()
    for number, (line, row) in enumerate(zip(lines, tiny.pairs(24), strict=True), 1):
        ask = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(ask, add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(row["completion"] + "<|im_end|>")
        assert line == {
            "source": f"train.jsonl:{number}",
            "input_ids": prompt + answer + tokenizer.encode("\n"),
            "trained": [False] * len(prompt) + [True] * len(answer) + [False],
        }


def test_seq2seq_has_target_ids_instead_of_a_mask(preview, write_config, tmp_path):
    sizes = {"d_kv": 8, "d_ff": 16, "decoder_start_token_id": 0}
    config = write_config(model={"base": tiny.save_model(tmp_path / "t5", "t5", **sizes)})
    line = json.loads(preview(config, "--rows", "1", "--json").out)
    assert list(line) == ["source", "input_ids", "target_ids"]


def test_text_marks_trained_tokens_and_shows_a_rows_markup_and_escapes_as_text(
    preview, write_config, tmp_path
):
    config = write_config()
    tiny.write_jsonl(tmp_path / "train.jsonl", [{"prompt": "[/red]\x1b[2J", "completion": "[b]x"}])
    shown = preview(config).out
    assert "<|im_start|>user\n[/red]\\x1b[2J<|im_end|>" in shown and "⟦[b]x<|im_end|>⟧" in shown


def test_on_a_terminal_trained_tokens_are_coloured(preview, write_config, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert f"\x1b[30;42m{tiny.pairs(1)[0]['completion']}<|im_end|>" in preview(write_config()).out


def test_every_stage_is_shown_unless_one_is_named(preview, write_config, tmp_path):
    (tmp_path / "code.py").write_text("sky = 'blue'\n")
    stages = [{"name": "pairs"}, {"name": "code", "data": {"train": "code.py", "fim": {"rate": 1}}}]
    config = write_config(stages=stages)
    shown = preview(config, "--rows", "1").out
    assert "Stage pairs" in shown and "<|fim_middle|>" in shown
    assert json.loads(preview(config, "--stage", "code", "--json").out)["source"] == "code.py:1"
    assert "pairs, code" in preview(config, "--stage", "x", code=2).err


def test_validation_examples_are_shown_on_request(preview, write_config):
    shown = preview(write_config(), "data.validation=0.25", "--validation", "--rows=all", "--json")
    assert len(shown.out.splitlines()) == 6


def test_a_broken_row_or_a_bad_count_is_refused(preview, write_config, tmp_path):
    config = write_config()
    assert "--rows" in preview(config, "--rows", "some", code=2).err
    (tmp_path / "train.jsonl").write_text('{"text": "a b"}\noops\n')
    assert "train.jsonl:2: the row is not valid JSON" in preview(config, code=2).err
