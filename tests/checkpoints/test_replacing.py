import os
import signal
from functools import partial

import pytest

from tests.checkpoints import faults
from tuneline import checkpoints
from tuneline.checkpoints import get_temporary_folder_and_move, replacing

OLD, NEW = ({"a": version, "b": version} for version in ("old", "new"))


def write(folder, files):
    with get_temporary_folder_and_move(folder) as scratch:
        for name, text in files.items():
            (scratch / name).write_text(text)


def read(folder):
    return {path.name: path.read_text() for path in folder.glob("*")}


def fail(folder):
    with pytest.raises(KeyError), get_temporary_folder_and_move(folder) as scratch:
        (scratch / "a").write_text("half")
        raise KeyError


@pytest.fixture(params=["exchange", "renames"])
def exchanges(request, monkeypatch, tmp_path_factory):
    if request.param == "renames":
        monkeypatch.setattr(replacing, "exchange", lambda *_: False)
    elif not replacing.exchange(tmp_path_factory.mktemp("a"), tmp_path_factory.mktemp("b")):
        pytest.skip("this filesystem cannot exchange two folders")
    return request.param == "exchange"


def test_the_library_has_exactly_its_six_names():
    assert all(callable(getattr(checkpoints, name)) for name in checkpoints.__all__)
    assert len(checkpoints.__all__) == 6 and not hasattr(checkpoints, "save")


def test_the_new_folder_replaces_the_old_whole_and_keeps_its_mode(tmp_path, exchanges):
    folder = tmp_path / "deep" / "out[1]"
    write(folder, OLD | {"stale": ""})
    folder.chmod(0o750)
    write(str(folder) + "/", NEW)
    assert read(folder) == NEW and os.listdir(folder.parent) == ["out[1]"]
    assert folder.stat().st_mode & 0o777 == 0o750


def test_an_exception_leaves_the_old_folder_or_none(tmp_path):
    fail(tmp_path / "out")
    assert os.listdir(tmp_path) == []
    write(tmp_path / "out", OLD)
    fail(tmp_path / "out")
    assert read(tmp_path / "out") == OLD and os.listdir(tmp_path) == ["out"]


def test_a_file_in_its_place_or_no_name_is_a_value_error(tmp_path):
    (tmp_path / "out").write_text("mine")
    for name in (tmp_path / "out", ""):
        with pytest.raises(ValueError):
            write(name, NEW)
    assert read(tmp_path) == {"out": "mine"}


def test_a_tilde_expands_and_a_link_stays_a_link(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("~/real", OLD)
    (tmp_path / "link").symlink_to("real")
    write("~/link", NEW)
    assert (tmp_path / "link").is_symlink() and read(tmp_path / "real") == NEW


def test_a_neighbours_unfinished_folder_is_left_alone(tmp_path):
    with get_temporary_folder_and_move(tmp_path / "big-out") as scratch:
        (scratch / "a").write_text("kept")
        write(tmp_path / "out", NEW)
    assert read(tmp_path / "big-out") == {"a": "kept"}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kind", ["kill", "full"])
def test_a_fault_at_any_point_leaves_a_whole_version(tmp_path, exchanges, kind):
    folder, log = tmp_path / "place" / "out", tmp_path / "trace"

    def replace_with(hook):
        write(folder, OLD)
        return faults.in_fork(lambda: hook() or write(folder, NEW))

    replace_with(partial(faults.trace, folder.parent, log))
    seen = []
    for index, call in enumerate(log.read_text().splitlines()):
        status = replace_with(partial(faults.fault, folder.parent, index, kind))
        assert kind != "kill" or status == -signal.SIGKILL
        seen.append(read(folder))
        if exchanges or kind == "full":
            assert read(folder) in (OLD, NEW), call
        folder.mkdir(exist_ok=True)  # As a restarted script may.
        fail(folder)
        assert read(folder) in (OLD, NEW), call
        write(folder, NEW)
        assert os.listdir(folder.parent) == ["out"], call
    assert OLD in seen and NEW in seen
    assert ({} in seen) == (kind == "kill" and not exchanges)
