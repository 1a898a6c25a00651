"""Every command writes its result whole, and a run outlasts what other people's file systems do."""

import errno
import io
import os
import re
import shutil
import stat
from pathlib import Path

import pytest

import zoo
from tests.support.repos import rl_zoo_repo
from tests.support.runs import final_zip, only_run
from zoo import files
from zoo.outputs import claim

PLAIN, NORMALIZED = "zoo:trpo/CartPole", "zoo:ppo/Acrobot"
WRITERS = {
    "new.zip": lambda out: zoo.migrate(PLAIN, out),
    "saved.zip": lambda out: zoo.save(zoo.load(PLAIN), out),
    "policy.onnx": lambda out: zoo.export(PLAIN, out),
    "curves.svg": lambda out: zoo.plot(PLAIN, out),
    "scores.svg": lambda out: zoo.compare(PLAIN, PLAIN, episodes=2, env_kwargs={"max_episode_steps": 5}, out=out),
    "replay.gif": lambda out: zoo.evaluate(PLAIN, episodes=1, env_kwargs={"max_episode_steps": 3}, video=out),
}
TRAIN = ["train", "--algo", "ppo", "--env", "CartPole", "-n", 96, "--engine", "sb3", "--eval-episodes", 1]
TINY = ["--hyperparams", "n_envs:1", "n_steps:32", "batch_size:32", "n_epochs:1", "normalize:true"]


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def before_each(monkeypatch, names, action, module=os):
    """Call `action` before each use of these functions of `module`, other than its own."""
    busy = []

    def watched(function):
        def call(*args, **kwargs):
            if not busy:
                busy.append(True)
                try:
                    action(function.__name__, *args)
                finally:
                    busy.clear()
            return function(*args, **kwargs)

        return call

    for name in names:
        monkeypatch.setattr(module, name, watched(getattr(module, name)))


def as_if_killed(command, folder, monkeypatch):
    """Copies of `folder` as a kill would have left it, before each of the command's changes."""
    copies = []
    monkeypatch.setattr("zoo.outputs._LOCKING_SECONDS", 0)

    def copy(*_):
        if folder.exists() and not (copies and contents(copies[-1]) == contents(folder)):
            copies.append(shutil.copytree(folder, folder.with_name(f"killed{len(copies)}")))

    with monkeypatch.context() as patch:
        before_each(patch, ("link", "replace", "unlink"), copy)
        command(folder)
    return copies


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_appears_meanwhile_in_the_home_folder_is_kept(name, home, monkeypatch):
    if name.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    out = home / "results" / name
    before_each(monkeypatch, ["fsync"], lambda *_: out.parent.exists() and out.write_bytes(b"theirs"))
    with pytest.raises(zoo.ZooError, match="appeared while this command ran"):
        WRITERS[name](f"~/results/{name}")
    assert contents(out.parent) == {name: b"theirs"}


def test_a_file_is_kept_where_there_are_no_hard_links(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", unsupported)
    first, second = claim(tmp_path / "out", False), claim(tmp_path / "out", False)
    with first.writing() as partial:
        partial.write_bytes(b"first")
    with pytest.raises(zoo.ZooError, match="appeared"), second.writing() as partial:
        partial.write_bytes(b"second")
    assert contents(tmp_path) == {"out": b"first"}


def test_a_command_spares_the_staging_folder_of_one_that_is_running(tmp_path):
    with claim(tmp_path / "out", False).writing() as partial:
        partial.write_bytes(b"slow")
        claim(tmp_path / "out", False)
    assert contents(tmp_path) == {"out": b"slow"}


def test_a_zip_that_appears_last_takes_no_statistics_of_ours(tmp_path, monkeypatch):
    def appear(_, _source, target):
        if target.name == "new.zip":
            target.write_bytes(b"theirs")

    before_each(monkeypatch, ["link"], appear)
    with pytest.raises(zoo.ZooError, match="appeared"):
        zoo.migrate(NORMALIZED, tmp_path / "new.zip")
    assert contents(tmp_path) == {"new.zip": b"theirs"}


def test_a_killed_migrate_leaves_a_whole_result_or_nothing_in_the_way(tmp_path, monkeypatch, zoo_cli):
    copies = as_if_killed(lambda folder: zoo.migrate(NORMALIZED, folder / "new.zip"), tmp_path / "out", monkeypatch)
    assert any((copy / "new_vecnormalize.pkl").exists() and not (copy / "new.zip").exists() for copy in copies)
    for copy in copies:
        was_done = (copy / "new.zip").exists()
        assert zoo_cli("migrate", NORMALIZED, "-o", copy / "new.zip").status == (2 if was_done else 0)
        assert sorted(contents(copy)) == ["new.zip", "new_vecnormalize.pkl"]


def test_a_killed_replacement_never_pairs_old_with_new(tmp_path, monkeypatch):
    def write(folder, text=b"new"):
        with claim(folder / "zip", True, companions=["statistics"]).writing() as partial:
            partial.write_bytes(text)
            partial.with_name("statistics").write_bytes(text)

    write(tmp_path / "out", b"older")
    for copy in as_if_killed(write, tmp_path / "out", monkeypatch):
        if (copy / "zip").exists():
            assert (copy / "zip").read_bytes() == (copy / "statistics").read_bytes()
        claim(copy / "zip", True)
        assert contents(copy) in ({"zip": text, "statistics": text} for text in (b"older", b"new"))


def test_a_killed_pull_is_finished_by_the_next(hub, tmp_path, monkeypatch):
    hub.add("me/agent", rl_zoo_repo())
    for copy in as_if_killed(lambda folder: zoo.pull("me/agent", folder), tmp_path / "out", monkeypatch):
        zoo.pull("me/agent", copy)
        assert contents(copy) == contents(tmp_path / "out")


def test_the_statistics_of_a_replaced_zip_go_with_it(tmp_path):
    zoo.migrate(NORMALIZED, tmp_path / "new.zip")
    zoo.migrate(PLAIN, tmp_path / "new.zip", force=True)
    assert list(contents(tmp_path)) == ["new.zip"]


def test_a_staging_folder_from_elsewhere_reaches_nothing_outside(tmp_path):
    (tmp_path / "mine").write_bytes(b"mine")
    output, status = claim(tmp_path / "download" / "out", False), (tmp_path / "mine").stat()
    with output.writing() as partial:
        partial.touch()
    staging = partial.parent.parent
    (staging / "new").mkdir(parents=True)
    (staging / "journal.json").write_text(f'{{"../mine": [4, {status.st_mtime_ns}], "out": [1, 1]}}')
    with pytest.raises(zoo.ZooError, match="leads out of"):
        claim(output.path, True)
    assert (tmp_path / "mine").exists()


def test_a_place_that_cant_be_written_is_refused_before_the_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(zoo.ZooError, match="is a file, where a folder must be"):
        zoo.export("no such agent.zip", tmp_path / "file" / "below" / "policy.h")


def test_a_run_waits_for_every_file_that_a_scanner_holds(zoo_cli, home, monkeypatch):
    tried, refused = set(), set()

    def hold(function, *args):
        if function == "open" and args[1:2] not in (("a",), ("r+b",)):
            return
        path = Path(args[-1] if function == "replace" else args[0])
        if path.is_relative_to(home) and path.exists() and path.name != ".lock":
            tried.symmetric_difference_update([path])
            if path in tried:
                refused.add(function)
                raise PermissionError(errno.EACCES, "Access is denied", str(path))

    monkeypatch.setattr(files, "_WAITS", (0,))
    before_each(monkeypatch, ("replace", "unlink"), hold)
    before_each(monkeypatch, ["open"], hold, io)
    outcome = zoo_cli(*TRAIN, "-f", "~/logs", "--save-freq", 32, "--eval-freq", 32, *TINY)
    assert outcome.status == 0, outcome.stderr
    assert zoo_cli("resume", only_run(home / "logs"), "-n", 32).status == 0
    assert zoo_cli("runs", "~/logs", "--clean", "--yes").status == 0
    assert refused == {"replace", "unlink", "open"}
    assert not tried


def test_only_one_module_renames_deletes_and_reopens_files():
    """Anywhere else, these would not wait for a file that is held."""
    call = re.compile(r"\.(unlink|rename|rmtree)\(|\bos\.(replace|remove)\(|shutil\.move|ZipFile\(\w+, .a")
    package = Path(zoo.__file__).parent
    assert [path.name for path in package.rglob("*.py") if call.search(path.read_text("utf-8"))] == ["files.py"]


def test_a_run_needs_no_folder_sync_and_no_route_to_tensorboard(zoo_cli, tmp_path, monkeypatch):
    def files_only(_, descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    def within_a_drive(path, start=os.curdir, relpath=os.path.relpath):
        if ("drive-d" in str(path)) != ("drive-d" in str(start)):
            raise ValueError("path is on mount 'D:', start on mount 'C:'")
        return relpath(path, start)

    before_each(monkeypatch, ["fsync"], files_only)
    monkeypatch.setattr(os.path, "relpath", within_a_drive)
    outcome = zoo_cli(*TRAIN, "-f", tmp_path / "logs", "--tensorboard-log", tmp_path / "drive-d", *TINY)
    assert outcome.status == 0, outcome.stderr
    assert final_zip(only_run(tmp_path / "logs")).exists()
