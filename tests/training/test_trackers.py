import json
import logging
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.processes import tuneline
from tuneline.config.loading import load_config
from tuneline.runs import metrics
from tuneline.runs.folder import RunFolder
from tuneline.training import trackers

# One start of a run: trains from a checkpoint to a step. W&B keeps state in its process.
START = """
import logging, sys
from tuneline.config.loading import load_config
from tuneline.runs import metrics
from tuneline.runs.folder import RunFolder
from tuneline.training import trackers

logging.basicConfig(level="INFO")
config, first, last = load_config(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
run = RunFolder(config.folder)
run.freeze(config)
metrics.rewind(run.metrics, first)
with trackers.tracking(config, run, first) as log:
    for step in range(first + 1, last + 1):
        metrics.append(run.metrics, line := {"step": step, "stage": "main", "loss": 1 / step})
        log(line)
"""


def start(config, first, last, port, **variables):
    environment = {
        k: v for k, v in os.environ.items() if "WANDB" not in k and "PROXY" not in k.upper()
    }
    home = {"HOME": str(config.parent), "XDG_CACHE_HOME": str(config.parent)}
    # Whatever the client might ask of another host goes to the same loopback port.
    addresses = ("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY")
    environment |= dict.fromkeys(addresses, f"http://127.0.0.1:{port}") | home | variables
    environment["WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"] = environment["WANDB_BASE_URL"]
    environment["NO_PROXY"] = "127.0.0.1"
    command = [sys.executable, "-c", START, config, str(first), str(last)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "failed" not in done.stderr, done.stderr
    return done.stderr


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


def offline_history(folder):
    """A .wandb file is a 7-byte header, then records, each after its checksum, length and kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("logs/wandb/offline-run-*/*.wandb")
    content, rows = path.read_bytes()[7:], []
    while content:
        end = 7 + int.from_bytes(content[4:6], "little")
        items, content = Record.FromString(content[7:end]).history.item, content[end:]
        if items:
            rows.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
    return path.name, [(row["_step"], row["loss"]) for row in rows]


@pytest.mark.slow
def test_with_no_login_or_no_network_wandb_keeps_one_whole_offline_run(write_config, closed_port):
    config = write_config(track=["wandb"])
    folder = config.parent / "runs/tiny"
    assert "no W&B login" in start(config, 0, 4, closed_port)
    name, _ = offline_history(folder)
    assert "cannot be reached" in start(config, 2, 6, closed_port, WANDB_API_KEY="k" * 40)
    assert offline_history(folder) == (name, [(step, 1 / step) for step in range(1, 7)])
    assert not any(b"k" * 40 in path.read_bytes() for path in folder.rglob("*") if path.is_file())


class Service(BaseHTTPRequestHandler):
    """As much of W&B's server as its client needs to start, resume and stream a run."""

    def do_POST(self):
        body, held = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        if self.path.endswith("file_stream"):
            chunk = body.get("files", {}).get("wandb-history.jsonl", {})
            held.history += chunk.get("content", [])
            held.streams.add(self.path)
        variables, project = body.get("variables") or {}, {"name": "p", "entity": {"name": "lab"}}
        bucket = {"id": "1", "name": variables.get("name"), "project": project, "config": "{}"}
        resumed = {
            "historyLineCount": len(held.history),
            "historyTail": json.dumps(held.history[-1:]),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "eventsTail": "[]",
            "summaryMetrics": "{}",
            "wandbConfig": '{"t": {}}',
        }
        data = {
            "viewer": {"id": "1", "entity": "lab", "username": "lab"},
            "upsertBucket": {"bucket": bucket},
            "model": {**project, "bucket": bucket | resumed if held.history else None},
            "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
        }
        answer = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_online_a_restart_continues_the_run_and_sends_what_a_kill_left_unsent(write_config):
    config = write_config(track=["wandb"])
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.history, server.streams = [], set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        login = {"port": server.server_port, "WANDB_API_KEY": "k" * 40}
        start(config, 0, 5, **login)
        del server.history[2:]
        start(config, 4, 7, **login)
        start(config, 6, 9, **login)
        server.shutdown()
    assert [json.loads(line)["_step"] for line in server.history] == list(range(1, 10))
    assert len(server.streams) == 1


def scalars(run, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run.logs / "tensorboard"), purge_orphaned_data=False).Reload()
    return [(event.step, pytest.approx(event.value)) for event in events.Scalars(tag)]


@pytest.mark.slow
def test_tensorboard_has_each_step_once_after_steps_are_trained_again(write_config):
    config = write_config(
        track=["tensorboard"], data={"validation": 0.2}, checkpoint={"every_steps": 2}
    )
    run = RunFolder(config.parent / "runs/tiny")
    tuneline("run", config).expect()
    for receipt in ("train", "export"):
        run.drop_receipt(receipt)
    (run.checkpoints / "step-000004").rename(config.parent / "lost")
    run.model.rename(config.parent / "exported")
    assert "after step 2" in tuneline("run", config).expect().stderr
    for tag in ("loss", "val_loss", "learning_rate"):
        logged = [(line["step"], line[tag]) for line in metrics.read(run.metrics) if tag in line]
        assert scalars(run, tag) == logged


def test_a_tracker_that_fails_or_hangs_never_stops_training(write_config, monkeypatch, caplog):
    def fails(_config, _run, lines):
        next(iter(lines))
        raise OSError("quota")

    release = threading.Event()
    monkeypatch.setitem(trackers.TRACKERS, "wandb", lambda *_: release.wait())
    monkeypatch.setitem(trackers.TRACKERS, "tensorboard", fails)
    monkeypatch.setattr(trackers, "FINISH_SECONDS", 1)
    monkeypatch.setattr(logging.getLogger("tuneline"), "propagate", True)
    config = load_config(write_config(track=["tensorboard", "wandb"]))
    with trackers.tracking(config, RunFolder(config.folder), 0) as log:
        for step in range(1, 1000):
            log({"step": step, "loss": 1.0})
    release.set()
    assert "tensorboard failed" in caplog.text and "wandb did not finish" in caplog.text
