"""What each released format stored still opens whole."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.processes import tuneline
from tuneline.runs import metrics
from tuneline.runs.folder import FORMAT_VERSION

WEIGHTS = "model/model.safetensors"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(f"format-{request.param}"), tmp_path / "stored")


def test_runs_show_their_state_scores_and_report(stored):
    found = tuneline("status", stored, "--json").expect().json()
    assert [(run["name"], run["state"], run["step"]) for run in found] == [
        ("finished", "finished", 4),
        ("paused", "paused", 1),
    ]
    (score,) = tuneline("scores", stored, "--json").expect().json()
    assert (score["task"], score["value"], score["stderr"]) == ("quiz", 0.75, 0.125)
    tuneline("report", stored / "runs/finished").expect()
    assert "quiz" in (stored / "runs/finished/report.html").read_text()


def test_a_paused_run_continues_to_the_weights_of_the_finished_one(stored):
    paused, finished = stored / "runs/paused", stored / "runs/finished"
    moved = [f"model.base={stored}/base", f"data.train={stored}/train.jsonl"]
    assert "Continuing after step 1" in tuneline("run", paused, *moved).expect().stderr
    ours, theirs = (
        [line.get("loss") or line["val_loss"] for line in metrics.read(run / "metrics.jsonl")]
        for run in (paused, finished)
    )
    assert ours == pytest.approx(theirs, rel=1e-4)
    # They were trained on another CPU. One step moves a weight by up to 1e-2.
    torch.testing.assert_close(
        load_file(paused / WEIGHTS), load_file(finished / WEIGHTS), atol=2e-4, rtol=0
    )


def test_a_finished_run_is_left_alone_and_its_checkpoint_exports_the_same_weights(stored):
    finished = stored / "runs/finished"
    assert "already trained" in tuneline("run", finished).expect().stderr
    tuneline("export", finished, f"model.base={stored}/base", "--to", stored / "model").expect()
    again, before = load_file(stored / WEIGHTS), load_file(finished / WEIGHTS)
    torch.testing.assert_close(again, before, atol=0, rtol=0)


def test_the_registry_keeps_its_model_and_scores(stored):
    url = f"sqlite:///{stored}/registry.db"
    model = (
        tuneline("registry", "show", "lab/finished", "--registry", url, "--json").expect().json()
    )
    assert model["run"] == "finished" and len(model["commit"]) == 40
    assert [score["value"] for score in model["scores"]] == [0.75]
