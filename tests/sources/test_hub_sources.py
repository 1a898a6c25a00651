import io
import os
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.repos import huggingface_sb3_repo, rl_zoo_repo, stock_zip, write_files
from zoo.errors import FailureError, ZooError
from zoo.sources.pull import pull
from zoo.sources.resolve import resolve

REPO = "other/agent"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def steps(source, **options):
    return resolve(source, **options).read().num_timesteps


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def test_rl_zoo_repo_gives_only_the_needed_files_of_one_commit(hub):
    commit = hub.add(REPO, rl_zoo_repo() | {"replay_buffer.pkl": b"large"})
    source = resolve(REPO)
    assert source.repo_id == REPO
    assert source.commit == commit
    assert source.run_dir is None
    assert source.read().statistics is not None
    needed = {"ppo-CartPole-v1.zip", "config.yml", "args.yml", "env_kwargs.yml", "vec_normalize.pkl", "README.md"}
    assert sorted(hub.downloads()) == sorted(needed)
    assert all(f"/resolve/{commit}/" in line for line in hub.requests if "/resolve/" in line)

    assert resolve(REPO, for_training=True).companions.replay_buffer.read_bytes() == b"large"
    assert hub.downloads()[len(needed) :] == ["replay_buffer.pkl"]


def test_huggingface_sb3_repo_has_its_env_in_the_card(hub):
    hub.add(REPO, huggingface_sb3_repo())
    assert resolve(REPO).read().manifest.env_id == "CartPole-v1"


def test_lone_zip_has_its_env_in_the_repos_name(hub):
    hub.add("other/ppo-CartPole-v1", {"models/final.zip": stock_zip()})
    assert resolve("other/ppo-CartPole-v1").read().manifest.env_id == "CartPole-v1"
    assert resolve(pull("other/ppo-CartPole-v1", "copy")).read().manifest.env_id == "CartPole-v1"


@pytest.mark.parametrize("top", ["", "model/"])
def test_repo_with_only_an_unzipped_checkpoint(hub, top):
    archive = zipfile.ZipFile(io.BytesIO(stock_zip(4)))
    hub.add(REPO, {top + name: archive.read(name) for name in archive.namelist()} | {f"{top}replay.mp4": b"video"})
    assert steps(REPO) == steps(pull(REPO)) == 4
    assert f"{top}replay.mp4" not in hub.downloads()


def test_revisions_and_files(hub):
    first = hub.add(REPO, {"m.zip": stock_zip(1)})
    hub.add(REPO, {"m.zip": stock_zip(2)}, branch="refs/pr/1")
    hub.add(REPO, {"m.zip": stock_zip(3), "best_model.zip": stock_zip(4)})
    expected = {
        REPO: 3,
        f"{REPO}@{first}": 1,
        f"hf://{REPO}@{first[:7]}/m": 1,
        f"hf://{REPO}@refs/pr/1": 2,
        f"{hub.url}/{REPO}/blob/{first}/m.zip": 1,
        f"https://huggingface.co/{REPO}/resolve/main/best_model.zip?download=true": 4,
    }
    assert {source: steps(source) for source in expected} == expected
    assert steps(REPO, load_best=True) == 4


def test_several_zips_are_listed_as_sources(hub):
    hub.add(REPO, {"a.zip": stock_zip(1), "b.zip": stock_zip(2)})
    with pytest.raises(ZooError, match="several") as error:
        resolve(REPO)
    assert not hub.downloads()
    assert [steps(line.strip()) for line in str(error.value).splitlines()[1:]] == [1, 2]


def test_offline_uses_the_cache(hub):
    commit = hub.add(REPO, rl_zoo_repo())
    online = resolve(REPO)
    hub.go_offline()
    hub.requests.clear()
    assert resolve(REPO) == online
    assert resolve(f"hf://{REPO}@{commit}").path == online.path
    assert steps(pull(REPO)) == 1000
    with pytest.raises(FailureError, match=r"not in the cache.*HF_HUB_OFFLINE"):
        resolve("hf://other/unseen")
    assert not hub.requests
    assert not hub.waits


def test_offline_never_takes_a_part_of_an_agent_for_the_whole(hub):
    hub.add(REPO, rl_zoo_repo() | {"replay_buffer.pkl": b"large"})
    resolve(REPO)
    hub.go_offline()
    with pytest.raises(FailureError, match=r"cache lacks replay_buffer\.pkl"):
        resolve(REPO, for_training=True)


@pytest.mark.parametrize("fault", [503, "drop"])
def test_outage_falls_back_to_the_last_whole_download(hub, capsys, fault):
    hub.add(REPO, {"m.zip": stock_zip(1)})
    resolve(REPO)
    hub.add(REPO, {"m.zip": stock_zip(2)})
    hub.fail("/resolve/", fault)
    with pytest.raises(FailureError):
        resolve(REPO)
    hub.fail("", fault)
    assert steps(REPO) == 1
    assert "cached commit" in capsys.readouterr().err


@pytest.mark.parametrize("request_", ["/revision/", "/tree/", "HEAD .*zip", "GET .*zip"])
@pytest.mark.parametrize("fault", [429, 500, "cut", "drop"])
def test_passing_faults_are_retried(hub, request_, fault):
    hub.add(REPO, {"m.zip": stock_zip(1)})
    hub.fail(request_, fault, times=2)
    assert pull(REPO).joinpath("m.zip").read_bytes() == stock_zip(1)
    assert hub.faults[0].times < 2


@pytest.mark.parametrize(
    ("request_", "fault", "message"),
    [("", 429, "rate"), ("", 502, "server error"), ("HEAD", 503, "server error"), ("GET .*zip", "cut", "connection")],
)
def test_lasting_faults_give_one_message_and_leave_nothing(hub, zoo_cli, here, request_, fault, message):
    hub.add(REPO, {"m.zip": stock_zip()})
    hub.fail(request_, fault)
    outcome = zoo_cli("pull", REPO, "-o", "out")
    assert outcome.status == 1
    assert message in outcome.stderr.splitlines()[-1]
    assert not list(here.iterdir())
    assert not [name for name in files_in(os.environ["HF_HUB_CACHE"]) if "snapshots" in name or "incomplete" in name]
    hub.heal()
    assert steps(REPO) == 0


def test_retry_after_is_obeyed_within_reason(hub):
    hub.add(REPO, {"m.zip": stock_zip()})
    hub.fail("/revision/", 429, times=1, Retry_After="300")
    with pytest.raises(FailureError, match="in 300 s"):
        pull(REPO)
    hub.fail("/revision/", 429, times=1, Retry_After="7")
    pull(REPO)
    assert hub.waits == [7]


def test_silent_server_is_given_up_on(hub, monkeypatch):
    monkeypatch.setattr("zoo.sources.client.SILENCE_LIMIT", 0.05)
    hub.fail("", "stall")
    with pytest.raises(FailureError, match="connection"):
        pull(REPO)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("other/absent", "no repo other/absent"),
        ("other/private", "or it is private"),
        ("other/gated", "is gated"),
        ("other/empty", "holds no checkpoint"),
        ("other/page", "HTML"),
        ("hf://other/page@v9", "no such revision"),
        ("hf://other/page/n.zip", "Did you mean m.zip?"),
        ("page", "owner/repo"),
    ],
)
def test_mistakes_are_named(hub, zoo_cli, here, source, message):
    hub.add("other/private", {"m.zip": stock_zip()}, private=True)
    hub.add("other/gated", {"m.zip": stock_zip()}, gated=True)
    hub.add("other/empty", {"README.md": "Soon", "train_eval_metrics.zip": b""})
    hub.add("other/page", {"m.zip": "<!DOCTYPE html><html></html>"})
    outcome = zoo_cli("pull", source)
    assert outcome.status == 2
    assert outcome.stdout == ""
    assert message in outcome.stderr
    assert len(outcome.stderr.splitlines()) == 1
    assert not list(here.iterdir())


@pytest.mark.parametrize("token", ["hf_secret_expired", "hf_secret\x01", "hf_secret_é", "hf_secret\x0bx"])
def test_bad_token_is_named_but_not_shown(hub, zoo_cli, monkeypatch, token):
    hub.add(REPO, {"m.zip": stock_zip()})
    monkeypatch.setenv("HF_TOKEN", token)
    outcome = zoo_cli("pull", REPO)
    assert outcome.status == 2
    assert "token" in outcome.stderr
    assert "secret" not in outcome.stderr


def test_names_that_lead_out_of_the_repo_are_ignored(hub):
    hostile = ["../up.zip", "/tmp/top.zip", "a/../../b.zip", "..\\win.zip", "C:drive.zip", "m/../../config.yml"]
    hub.add(REPO, dict.fromkeys([*hostile, "m.zip"], stock_zip()))
    pull(REPO, "out")
    assert hub.downloads() == ["m.zip"]
    assert files_in(".") == ["out/.zoo-origin.json", "out/m.zip"]


def test_pulled_folder_is_a_source_that_knows_its_commit(hub, zoo_cli):
    commit = hub.add(REPO, rl_zoo_repo())
    assert zoo_cli("pull", REPO, "--json").json["commit"] == commit
    assert not any(path.is_symlink() for path in Path("agent").iterdir())
    source = resolve("agent")
    assert source.repo_id == REPO
    assert source.commit == commit
    assert source.run_dir is None
    assert source.read().statistics is not None
    source.path.write_bytes(stock_zip(5))
    assert resolve("agent").repo_id is None


def test_second_pull_updates_the_copy_but_spares_edits(hub):
    hub.add(REPO, rl_zoo_repo())
    folder = pull(REPO)
    hub.add(REPO, dict.fromkeys(rl_zoo_repo()) | {"new.zip": stock_zip(2), "README.md": "New"})
    write_files(folder, {"README.md": "My edit", "notes.txt": "Mine"})
    with pytest.raises(ZooError, match=r"holds README\.md\. .*--force"):
        pull(REPO)
    assert steps(folder) == 1000
    pull(REPO, force=True)
    assert files_in(folder) == [".zoo-origin.json", "README.md", "new.zip", "notes.txt"]
    hub.add(REPO, {"new.zip": stock_zip(3)})
    assert steps(pull(REPO)) == 3


def test_resume_point_is_fetched_only_for_training(hub, capsys):
    hub.add(REPO, {"m.zip": stock_zip(1000), "resume/point.zip": stock_zip(1000)})
    assert resolve(REPO).resume_point is None
    assert hub.downloads() == ["m.zip"]
    for name in (REPO, pull(REPO)):
        source = resolve(name, for_training=True)
        assert source.path.name == "m.zip"
        assert source.resume_point.name == "point.zip"
        assert source.repo_id == REPO

    hub.add(REPO, {"resume/point.zip": stock_zip(20)})
    assert [steps(REPO), steps(REPO, for_training=True), steps(pull(REPO), for_training=True)] == [1000, 20, 20]
    assert "a later run" in capsys.readouterr().err
    assert steps(f"hf://{REPO}/m.zip", for_training=True) == 1000

    hub.add(REPO, {"m.zip": None})
    assert steps(REPO) == steps(pull(REPO)) == 20


def test_tests_are_kept_on_loopback():
    # Only the event that precedes a connection is raised: no socket is opened.
    sys.audit("socket.connect", None, ("127.0.0.1", 80))
    with pytest.raises(PermissionError, match="loopback"):
        sys.audit("socket.getaddrinfo", "elsewhere.invalid", 443, 0, 0, 0)
    assert os.environ["HF_ENDPOINT"].startswith("http://127.0.0.1:")
    assert (Path(os.environ["PYTHONPATH"].split(os.pathsep)[0]) / "sitecustomize.py").is_file()
