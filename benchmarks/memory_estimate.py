"""Compare `check`'s memory estimate with the measured peak of real two-step runs.

python benchmarks/memory_estimate.py [--data gsm8k.jsonl] [--case NAME ...] [KEY=VALUE ...]

The data is GSM8K (openai/gsm8k), or a local copy of it. The peak is the largest resident set that
the kernel saw for the whole `tuneline run`: check, loading, training, checkpoint and export.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from processes import TUNELINE, measured

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = {
    "smollm2": {"base": SMOL},
    "gpt2": {"base": "openai-community/gpt2"},
    "t5-small": {"base": "google-t5/t5-small"},
    "smollm2-lora": {"base": SMOL, "lora": {"rank": 16}},
}
TOLERANCE = 0.25


def compare(case: str, data: Path | None, overrides: list[str]) -> tuple[int, int]:
    source = str(data.absolute()) if data else {"path": "openai/gsm8k", "subset": "main"}
    values = {
        "model": CASES[case],
        "data": {"train": source, "columns": {"prompt": "question", "completion": "answer"}},
        "train": {"steps": 2, "batch_size": 8, "device": "cpu"},
    }
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, f"{case}.yaml")
        config.write_text(json.dumps(values))
        arguments = [str(config), *overrides]
        checked = subprocess.check_output([*TUNELINE, "check", *arguments, "--here", "--json"])
        estimate = json.loads(checked)["estimate"]["host_memory"]
        return estimate, measured([*TUNELINE, "run", *arguments])[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a local copy of GSM8K")
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    print("| case | estimate, GB | measured, GB | estimate / measured |\n|---|---|---|---|")
    worst = 0.0
    for case in options.case or CASES:
        estimate, peak = compare(case, options.data, options.overrides)
        worst = max(worst, abs(estimate / peak - 1))
        figures = (f"{figure:.2f}" for figure in (estimate / 1e9, peak / 1e9, estimate / peak))
        print(f"| {case} | {' | '.join(figures)} |", flush=True)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
