import pytest

from tests.support.repos import bare_point, huggingface_sb3_repo, steps_of_point, stock_zip, until, write_files
from zoo.checkpoint.manifest import Manifest
from zoo.errors import ZooError
from zoo.publishing import uploader as module
from zoo.publishing.progress import Claim
from zoo.publishing.uploader import Uploader
from zoo.sources.resolve import resolve

REPO = "me/live"
POINT = "resume/point.zip"


@pytest.fixture
def offer(tmp_path):
    """Offer a point and delete it at once, as retention may."""

    def offer(uploader, steps):
        point = write_files(tmp_path, {f"resume/{steps}.zip": bare_point(steps)}) / f"resume/{steps}.zip"
        uploader.offer(point)
        point.unlink()

    return offer


def test_newest_point_wins_while_the_hub_stalls(hub, offer):
    uploader = Uploader(REPO, private=True, claim=Claim("run"))
    uploader.check()
    hub.fail("PUT", "stall", times=1)
    offer(uploader, 1)
    until(lambda: hub.faults[0].times == 0)
    offer(uploader, 2)
    offer(uploader, 3)
    hub.heal()
    uploader.close()
    assert hub.repos[REPO].private
    assert 2 not in map(steps_of_point, hub.repos[REPO].commits.values())
    assert resolve(REPO, for_training=True).read().num_timesteps == 3


def test_outage_is_one_note_and_uploads_follow(hub, offer, monkeypatch, capsys):
    monkeypatch.setattr(module, "RETRY_SECONDS", 0.01)
    hub.fail("", 503)
    uploader = Uploader(REPO)
    uploader.check()
    offer(uploader, 1)
    until(lambda: len(hub.requests) > 3)
    hub.heal()
    until(lambda: REPO in hub.repos and POINT in hub.repos[REPO].files)
    uploader.close()
    assert capsys.readouterr().err.count("note:") == 1


def test_abandoned_upload_never_lands_on_a_later_commit(hub, offer, monkeypatch, capsys):
    monkeypatch.setattr(module, "CLOSE_SECONDS", 0.01)
    uploader = Uploader(REPO)
    uploader.check()
    hub.fail("PUT", "stall", times=1)
    offer(uploader, 1)
    until(lambda: hub.faults[0].times == 0)
    uploader.close()
    assert "has not reached" in capsys.readouterr().err
    finished = hub.add(REPO, {"m.zip": stock_zip(9)})
    hub.heal()
    uploader._thread.join()
    assert hub.repos[REPO].head == finished


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        ("", REPO, "needs a Hugging Face token"),
        ("hf_loopback_me_read_only", "me/empty", "no permission"),
        ("hf_loopback_other", REPO, "no permission"),
        ("hf_loopback_me", "live", "not a repo id"),
        ("hf_loopback_me", "me/taken", "other work"),
    ],
)
def test_mistakes_are_found_before_training(hub, monkeypatch, token, repo, message):
    hub.add("me/empty", {})
    hub.add("me/taken", huggingface_sb3_repo())
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(ZooError, match=message):
        Uploader(repo).check(Manifest("ppo", "CartPole-v1"))


def test_train_pushes_points_then_the_agent(hub, zoo_cli, tmp_path):
    small = ["--hyperparams", "n_envs:1", "n_steps:64"]
    train = ["train", "--algo", "a2c", "--env", "CartPole", "-n", 256, "-f", tmp_path, "--engine", "sb3"]
    outcome = zoo_cli(*train, "--save-freq", 64, "--eval-freq", -1, "--push-to", REPO, *small)
    assert outcome.status == 0, outcome.stderr
    assert any(POINT in files and "README.md" not in files for files in hub.repos[REPO].commits.values())
    source = resolve(REPO, for_training=True)
    assert source.path.name == "a2c-CartPole-v1.zip"
    assert source.read().num_timesteps == 256
