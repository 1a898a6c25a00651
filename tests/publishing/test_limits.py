"""The Hub's allowance of commits, its storage quota, Xet's refusals, and pushes that meet."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from tests.support.repos import bare_point, steps_of_point, stock_zip, until, write_files
from zoo.errors import FailureError, ZooError
from zoo.publishing import repo, uploader
from zoo.publishing.progress import Claim
from zoo.publishing.push import push

REPO = "me/agent"
ZIP = "ppo-CartPole-v1.zip"


@pytest.fixture
def agent(tmp_path, hub):
    return write_files(tmp_path, {ZIP: stock_zip(5)}) / ZIP


@pytest.fixture
def points(tmp_path, hub, monkeypatch):
    """An uploader on a clock that stands still. `offer(steps, at)` sets the clock, and waits for what follows."""
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(uploader, "time", clock)
    points = uploader.Uploader(REPO, claim=Claim("run"))
    points.check()

    def offer(steps, at):
        with points._changed:
            clock.monotonic = lambda: at
            points.offer(write_files(tmp_path, {f"resume/{steps}.zip": bare_point(steps)}) / f"resume/{steps}.zip")
        until(lambda: not points._sending and (points._waiting is None or at < points._due))
        return steps_of_point(hub.repos[REPO].files) == steps

    def finish():
        points.release(is_sent=True)
        points.close()

    yield SimpleNamespace(offer=offer, close=points.close, finish=finish)
    finish()


def test_points_are_spaced_in_time_and_a_stopped_run_sends_its_last(hub, points):
    assert [points.offer(steps, at) for steps, at in enumerate([0, 1, 299, 300, 301])] == [1, 0, 0, 1, 0]
    points.close()
    assert steps_of_point(hub.repos[REPO].files) == 4


def test_a_finished_run_spends_no_commit_on_its_last_point(hub, points):
    assert points.offer(1, 0) is True
    assert points.offer(2, 1) is False
    points.finish()
    assert len(hub.repos[REPO].commits) == 2


def test_large_points_are_spaced_by_all_that_was_sent(points, monkeypatch):
    monkeypatch.setattr(uploader, "SECONDS_PER_BYTE", 1000 / len(bare_point(1)))
    assert [points.offer(steps, at) for steps, at in enumerate([0, 990, 1010, 2900, 3100])] == [1, 0, 1, 0, 1]


def test_the_end_of_the_allowance_is_kept_for_the_agent(hub, points, agent):
    hub.commits_left = 2
    assert points.offer(1, 0) is True
    assert points.offer(2, 2000) is False
    points.finish()
    assert push(agent, REPO, episodes=1, video=False)["commit"] == hub.repos[REPO].head


def test_a_spent_allowance_pauses_the_points_for_as_long_as_the_hub_says(hub, points, capsys):
    hub.commits_left = 0
    assert not points.offer(1, 0)
    hub.commits_left, asked = 100, len(hub.requests)
    assert points.offer(2, 2999) is False
    assert len(hub.requests) == asked
    assert points.offer(3, 3001) is True
    assert "in 3001 s" in capsys.readouterr().err


def test_where_open_files_cannot_be_deleted_no_point_is_held_open(hub, points, monkeypatch):
    opened, real_open = [], Path.open
    monkeypatch.setattr(uploader, "OPEN_FILES_CAN_BE_DELETED", False)
    monkeypatch.setattr(Path, "open", lambda *args, **kwargs: opened.append(real_open(*args, **kwargs)) or opened[-1])
    assert points.offer(1, 0) is True
    assert points.offer(2, 1) is False
    assert [file.name for file in opened if not file.closed] == []
    points.close()
    assert steps_of_point(hub.repos[REPO].files) == 2


@pytest.mark.parametrize("request_", ["/commit/", "/preupload/"])
def test_a_short_rate_limit_is_waited_for_and_a_long_one_is_reported(hub, agent, request_):
    hub.fail(request_, 429, times=1, RateLimit='"api";r=0;t=1800')
    with pytest.raises(FailureError, match="in 1801 s"):
        push(agent, REPO, episodes=1, video=False)
    hub.fail(request_, 429, times=1, RateLimit='"api";r=0;t=20')
    assert push(agent, REPO, episodes=1, video=False)["commit"] == hub.repos[REPO].head
    assert hub.waits == [21]


@pytest.mark.parametrize("xet", [False, True])
def test_a_full_quota_is_not_taken_for_a_missing_permission(hub, agent, monkeypatch, xet):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", not xet)
    hub.quota = 0
    with pytest.raises(FailureError, match=r"no room.*storage limit reached"):
        push(agent, REPO, episodes=1, video=False)
    assert any("xet-write-token" in line for line in hub.requests) == xet


def test_a_refusal_by_xets_storage_is_not_taken_for_an_outage(hub, agent, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    with pytest.raises(ZooError, match=r"refused the upload.*403 Forbidden, from its Xet storage"):
        push(agent, REPO, episodes=1, video=False)
    assert not hub.waits


@pytest.mark.parametrize("step", ["create", "commit"])
@pytest.mark.parametrize("name", [ZIP, "a2c-CartPole-v1.zip"])
def test_two_first_pushes_do_not_overwrite_each_other(hub, agent, monkeypatch, step, name):
    push(agent, "me/model", episodes=1, video=False)
    theirs = {"README.md": hub.repos["me/model"].files["README.md"], name: stock_zip(9)}
    ours = getattr(repo, step)

    def overtaken(*args):
        monkeypatch.setattr(repo, step, ours)
        hub.add(REPO, theirs)
        return ours(*args)

    monkeypatch.setattr(repo, step, overtaken)
    with pytest.raises(ZooError, match="would replace"):
        push(agent, REPO, episodes=1, video=False)
    assert hub.repos[REPO].files.items() >= theirs.items()
