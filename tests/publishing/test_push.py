import io
import json
import shlex
import shutil
import zipfile
from pathlib import Path

import pytest

import zoo
from tests.support.cards import blocks, card_of, run_without_zoo
from tests.support.repos import huggingface_sb3_repo, rl_zoo_repo, rl_zoo_run, stock_zip, write_files
from zoo.errors import FailureError, RenderError, ZooError
from zoo.sources.hints import split_card
from zoo.sources.resolve import resolve

REPO = "me/ppo-CartPole-v1"
ZIP = "ppo-CartPole-v1.zip"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def no_display(monkeypatch):
    """Nothing can be drawn, as where MuJoCo lacks a GL library. That also keeps these tests quick."""

    def refuse(*args, **kwargs):
        raise RenderError("Install libosmesa6.")

    monkeypatch.setattr("zoo.evaluation.video.record_video", refuse)


@pytest.fixture
def lone_zip(here, no_display):
    return write_files(here, {ZIP: stock_zip(5)}) / ZIP


def test_push_makes_one_commit_that_others_can_use(hub, zoo_cli, ppo_run, monkeypatch):
    result = zoo_cli("push", ppo_run, REPO, "--episodes", 2, "--json").json
    repo = hub.repos[REPO]
    assert len(repo.commits) == 2
    assert repo.head == result["commit"]
    assert repo.private is False
    rl_zoo = {ZIP, "config.yml", "args.yml", "env_kwargs.yml", "vec_normalize.pkl", "train_eval_metrics.zip"}
    shown = {"README.md", "replay.mp4", "learning_curve.png", "results.json", "config.json"}
    assert set(repo.files) - {".gitattributes"} == set(result["files"]) == rl_zoo | shown
    assert repo.files[ZIP] == (ppo_run / "CartPole-v1.zip").read_bytes()
    assert repo.files[ZIP] in hub.lfs.values()
    assert repo.files["replay.mp4"][4:8] == b"ftyp"
    assert "0.monitor.csv" in zipfile.ZipFile(io.BytesIO(repo.files["train_eval_metrics.zip"])).namelist()
    assert "Stable-Baselines3" in json.loads(repo.files["config.json"])["system_info"]
    assert not [name for name, content in repo.files.items() if b"hf_loopback" in content]

    score = zoo.evaluate(REPO, episodes=2, seed=0)
    results = json.loads(repo.files["results.json"])
    assert results["mean_reward"] == score["mean_reward"]
    assert results["n_eval_episodes"] == 2
    metadata, body = split_card(card_of(hub))
    assert metadata["library_name"] == "stable-baselines3"
    assert metadata["tags"][0] == "CartPole-v1"
    assert "base_model" not in metadata
    (model,) = metadata["model-index"]
    assert model["name"] == "PPO"
    assert model["results"][0]["metrics"][0]["value"] == f"{score['mean_reward']:.2f} +/- {score['std_reward']:.2f}"
    assert "| `n_steps` | `128` |" in body

    with_zoo, stock = blocks(body, "python")
    exec(with_zoo, {})
    names = run_without_zoo(stock, monkeypatch)
    assert (names["env"].obs_rms.mean == resolve(ppo_run).read().statistics.obs_rms.mean).all()
    for line in blocks(body, "bash")[0].replace("100000", "256").splitlines():
        assert zoo_cli(*shlex.split(line)[1:], *(["--episodes", 1] if "eval" in line else [])).status == 0


def test_goal_agent_goes_without_a_video_where_none_can_be_drawn(hub, zoo_cli, her_run, no_display, monkeypatch):
    outcome = zoo_cli("push", her_run, "me/reach", "--episodes", 1, "--private")
    assert outcome.status == 0
    assert "libosmesa6" in outcome.stderr
    assert hub.repos["me/reach"].private
    assert "replay.mp4" not in hub.repos["me/reach"].files
    card = card_of(hub, "me/reach")
    assert "# SAC + HER on FetchReach-v4" in card
    assert "Success rate" in card
    assert "<video" not in card
    assert "import gymnasium_robotics" in card
    run_without_zoo(blocks(card, "python")[1], monkeypatch)


def test_snippet_rebuilds_wrappers_and_frame_stack(hub, zoo_cli, no_display, monkeypatch):
    wrapper = "env_wrapper:[{'sb3_contrib.common.wrappers.TimeFeatureWrapper': {'test_mode': True}}]"
    settings = [wrapper, "frame_stack:2", "normalize:true", "n_envs:1", "n_steps:16", "batch_size:16", "n_epochs:1"]
    train = ["train", "--algo", "ppo_mask", "--env", "CartPole", "-n", 16, "--engine", "sb3", "--json"]
    run = zoo_cli(*train, "--eval-freq", -1, "--hyperparams", *settings).json["run"]
    zoo.push(run, "me/wrapped", episodes=1)
    assert run_without_zoo(blocks(card_of(hub, "me/wrapped"), "python")[1], monkeypatch)["env"].reset().shape == (1, 10)


def test_retrained_agent_names_its_base(hub, zoo_cli, no_display):
    commit = hub.add("other/base", huggingface_sb3_repo())
    hub.add(REPO, {"README.md": "---\nlicense: mit\n---\nFor my thesis.\n"})
    small = ["--hyperparams", "n_steps:64", "n_epochs:1"]
    run = zoo_cli("resume", "other/base", "-n", 64, "--engine", "sb3", "--json", *small).json["run"]
    zoo.push(run, REPO, episodes=1)
    metadata, body = split_card(card_of(hub))
    assert metadata["base_model"] == "other/base"
    assert metadata["license"] == "mit"
    assert f"other/base/tree/{commit}" in body
    assert body.endswith("For my thesis.\n")


def test_old_checkpoint_is_published_rewritten(hub, shared, no_display, monkeypatch):
    zoo.push(shared / "checkpoints/rl-zoo/ppo/LunarLander-v2_1", "me/lander", episodes=1)
    assert "ppo-LunarLander-v3.zip" in hub.repos["me/lander"].files
    model = run_without_zoo(blocks(card_of(hub, "me/lander"), "python")[1], monkeypatch)["model"]
    assert model.lr_schedule(1) == 0.0003
    assert model.clip_range(1) == 0.2


def test_foreign_run_takes_its_companions_into_the_zip(hub, here, no_display):
    zoo.push(write_files(here / "CartPole-v1_1", rl_zoo_run()), REPO, episodes=1)
    alone = resolve(write_files(here / "alone", {"m.zip": hub.repos[REPO].files[ZIP]})).read()
    assert alone.manifest.env_id == "CartPole-v1"
    assert alone.num_timesteps == 1000
    assert alone.statistics is not None


def test_dry_run_needs_no_account_and_spares_files(hub, zoo_cli, lone_zip, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    command = ["push", lone_zip, REPO, "--episodes", 1, "--dry-run", "out"]
    write_files(Path("out"), {"README.md": "Mine", "vec_normalize.pkl": "An earlier agent's"})
    refused = zoo_cli(*command)
    assert refused.status == 2
    assert "README.md, vec_normalize.pkl" in refused.stderr
    assert Path("out/README.md").read_text() == "Mine"
    assert zoo_cli(*command, "--force").status == 0
    checkpoint = resolve("out").read()
    assert checkpoint.num_timesteps == 5
    assert checkpoint.statistics is None
    assert not hub.requests


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        (None, REPO, "hf auth login"),
        ("hf_expired", REPO, "did not accept the token"),
        ("hf_loopback_me_read_only", REPO, "no permission"),
        ("hf_loopback_me", "other/new", "no permission"),
        ("hf_loopback_me", "other/theirs", "no permission"),
        ("hf_loopback_me", "me/a;b", "not a repo id"),
        ("hf_loopback_me", "me/a@v2", "main branch"),
    ],
)
def test_refusals_are_explained(hub, zoo_cli, lone_zip, monkeypatch, token, repo, message):
    hub.add("other/theirs", {})
    monkeypatch.setenv("HF_TOKEN", token or "")
    outcome = zoo_cli("push", lone_zip, repo, "--episodes", 1)
    assert outcome.status == 2
    assert message in outcome.stderr.splitlines()[-1]
    assert [list(repo.files) for repo in hub.repos.values()] == [[".gitattributes"]]


def test_private_agent_never_goes_to_a_public_repo(hub, lone_zip):
    hub.add(REPO, {})
    with pytest.raises(ZooError, match="is public"):
        zoo.push(lone_zip, REPO, private=True, force=True)
    assert not hub.lfs


def test_other_work_is_only_replaced_on_request(hub, lone_zip, capsys):
    before = hub.add(REPO, rl_zoo_repo() | {"train.py": "print()"})
    with pytest.raises(ZooError, match=r"other work.*vec_normalize\.pkl.*--force"):
        zoo.push(lone_zip, REPO)
    assert hub.repos[REPO].head == before
    result = zoo.push(lone_zip, REPO, episodes=1, force=True)
    assert set(hub.repos[REPO].files) - set(result["files"]) == {".gitattributes", "train.py"}
    assert f"stays at hf://{REPO}@{before}" in capsys.readouterr().err


def test_agent_may_go_back_to_its_own_repo(hub, no_display):
    hub.add(REPO, huggingface_sb3_repo())
    zoo.push(REPO, REPO, episodes=1)
    assert resolve(REPO).path.name == ZIP
    assert "base_model" not in split_card(card_of(hub))[0]


def test_second_push_keeps_what_people_added_and_nothing_stale(hub, ppo_run, lone_zip):
    zoo.push(ppo_run, REPO, episodes=1, resumable=True)
    edited = card_of(hub).replace("tags:\n", "license: mit\ntags:\n- homework\n") + "\n## Thanks\n"
    hub.add(REPO, {"README.md": edited.replace("\n", "\r\n")})
    zoo.push(lone_zip, REPO, episodes=1)
    source = resolve(REPO, for_training=True)
    assert source.read().num_timesteps == 5
    assert source.resume_point is None
    assert source.companions.statistics is None
    assert "learning_curve.png" not in hub.repos[REPO].files
    metadata, body = split_card(card_of(hub))
    assert metadata["license"] == "mit"
    assert metadata["tags"][-1] == "homework"
    assert body.count("# PPO on") == body.count("## Thanks") == 1


@pytest.mark.parametrize(
    ("request_", "fault"),
    [("create", 500), ("validate", 502), ("PUT", 503), ("/commit/", 429), ("/commit/", 412), ("/commit/", "lose")],
)
def test_passing_faults_still_give_one_commit(hub, lone_zip, request_, fault):
    hub.fail(request_, fault, times=1)
    assert zoo.push(lone_zip, REPO, episodes=1)["commit"] == hub.repos[REPO].head
    assert len(hub.repos[REPO].commits) == 2
    assert hub.faults[0].times == 0


def test_lasting_fault_commits_nothing(hub, lone_zip):
    hub.fail("PUT", 503)
    with pytest.raises(FailureError, match="server error"):
        zoo.push(lone_zip, REPO, episodes=1)
    assert list(hub.repos[REPO].files) == [".gitattributes"]


def test_resumable_push_resumes_as_the_run_itself_does(hub, zoo_cli, ppo_run, no_display):
    zoo.push(ppo_run, REPO, episodes=1, resumable=True)
    hub.new_cache()
    runs = [zoo_cli("resume", s, "-n", 256, "--engine", "sb3", "--json").json["run"] for s in (ppo_run, REPO)]
    local, remote = (zoo.load(run).model.policy.parameters_to_vector() for run in runs)
    assert (local == remote).all()
    assert (local != zoo.load(ppo_run).model.policy.parameters_to_vector()).any()


def test_unfinished_run_is_published_without_its_state(hub, here, ppo_run, no_display):
    shutil.copytree(ppo_run / "resume", here / "run/resume")
    zoo.push("run", REPO, episodes=1)
    assert not [name for name in zipfile.ZipFile(resolve(REPO).path).namelist() if name.startswith("resume/")]
    assert resolve(REPO, for_training=True).resume_point is None


def test_agent_that_lost_its_statistics_is_held_back(hub, here):
    run = write_files(here / "CartPole-v1_1", rl_zoo_run())
    (run / "CartPole-v1/vecnormalize.pkl").unlink()
    with pytest.raises(ZooError, match="statistics are missing"):
        zoo.push(run, REPO)
    assert not hub.repos


def test_resumable_needs_a_resume_point(lone_zip):
    with pytest.raises(ZooError, match="no resume point"):
        zoo.push(lone_zip, REPO, resumable=True)
