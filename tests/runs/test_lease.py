import json
import multiprocessing
import os
import signal
import time

import pytest

from tuneline.errors import TunelineError
from tuneline.runs import lease

fork = multiprocessing.get_context("fork")


def die_holding(folder):
    with lease.hold(folder):
        os.kill(os.getpid(), signal.SIGKILL)


def count_up(folder, times):
    """Loses counts unless the lease really excludes the others."""
    while times:
        try:
            with lease.hold(folder):
                value = int((folder / "count").read_text())
                time.sleep(0.001)
                (folder / "count").write_text(str(value + 1))
                times -= 1
        except lease.LeaseHeld:
            time.sleep(0.001)


def test_a_second_writer_is_told_who_holds_the_run(tmp_path):
    with lease.hold(tmp_path), pytest.raises(lease.LeaseHeld, match=f"process {os.getpid()} on"):
        with lease.hold(tmp_path):
            pass
    assert list(tmp_path.iterdir()) == []


def test_contenders_for_a_killed_owners_lease_never_hold_it_together(tmp_path):
    owner = fork.Process(target=die_holding, args=(tmp_path,))
    owner.start()
    owner.join()
    assert list(tmp_path.glob("*.lease"))
    (tmp_path / "count").write_text("0")
    contenders = [fork.Process(target=count_up, args=(tmp_path, 25)) for _ in range(4)]
    for process in contenders:
        process.start()
    for process in contenders:
        process.join()
    assert (tmp_path / "count").read_text() == "100"


def test_an_owner_on_another_host_counts_until_it_falls_silent(tmp_path):
    path = tmp_path / "writer.1.lease"
    path.write_text(json.dumps({"host": "elsewhere", "pid": 1}))
    assert lease.holder(tmp_path).host == "elsewhere"
    os.utime(path, (0, time.time() - lease.SILENT_SECONDS - 1))
    assert lease.holder(tmp_path) is None


def test_a_requeued_job_takes_over_from_its_own_earlier_life(tmp_path, monkeypatch):
    (tmp_path / "writer.1.lease").write_text(json.dumps({"host": "dead", "pid": 1, "job": "7"}))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert lease.holder(tmp_path) is None


def test_a_replaced_owner_may_not_write(tmp_path):
    with lease.hold(tmp_path) as held:
        held.confirm()
        held.path.write_text(json.dumps({"host": "elsewhere", "pid": 1}))
        with pytest.raises(TunelineError, match="took this run over"):
            held.confirm()
    assert held.path.exists()
