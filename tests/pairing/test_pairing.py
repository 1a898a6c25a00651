"""Which statistics and which buffer are an agent's own, and what a folder's links may reach."""

import functools
import io
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import zoo
from tests.support.repos import ARGS, CONFIG, stock_zip, write_files
from zoo.files import atomic, refuse_links
from zoo.sources.resolve import resolve

SETTINGS = {
    PPO: {"n_steps": 16, "batch_size": 16, "n_epochs": 1},
    SAC: {"buffer_size": 500, "learning_starts": 10**6},
    DQN: {"buffer_size": 500, "learning_starts": 10**6},
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tiny(algorithm, venv, seed=0):
    return algorithm("MlpPolicy", venv, seed=seed, policy_kwargs={"net_arch": [4]}, device="cpu", **SETTINGS[algorithm])


def saved(model):
    model.save(file := io.BytesIO())
    return file.getvalue()


@functools.cache
def trained(algorithm=PPO, seed=0, steps=64, env="Pendulum-v1", normalize=True):
    """The bytes of an agent, and of its statistics."""
    venv = make_vec_env(env, seed=seed)
    venv = VecNormalize(venv) if normalize else venv
    model = tiny(algorithm, venv, seed).learn(steps)
    return saved(model), pickle.dumps(venv) if normalize else None


def used_later(statistics):
    """The same statistics after an evaluation, which leaves only their count to go by."""
    wrapper = pickle.loads(statistics)
    wrapper.set_venv(make_vec_env("Pendulum-v1", seed=9))
    wrapper.training = False
    wrapper.reset()
    return pickle.dumps(wrapper)


def chosen(source, **options):
    path = resolve(source, **options).companions.statistics
    return path and os.path.relpath(path)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
@pytest.mark.parametrize(
    ("agent", "statistics"),
    [
        ("final_model.zip", "final_vecnormalize.pkl"),
        ("dqn_agent.zip", "vecnormalize_dqn.pkl"),
        ("model.zip", "vecnorm.pkl"),
        ("model.zip", "env"),
        ("model.zip", "stats/pendulum.pickle"),
        ("models/agent.zip", "stats/norm.pkl"),
        ("best_model/best_model.zip", "vecnormalize.pkl"),
        ("lr_0.001", "scaler.pkl"),
        ("model.zip", "vn.bin"),
        ("model.zip", "data/scaler.pkl"),
        ("weights/agent.zip", "config/vecnorm.pkl"),
        ("logs/best/best_model.zip", "vecnorm.pkl"),
        ("models/first/model.zip", "stats/first/vecnorm.pkl"),
    ],
)
def test_statistics_are_known_by_their_content(algorithm, agent, statistics, capsys):
    model, own = trained(algorithm)
    others = {"results.pkl": pickle.dumps([1]), "vec_normalize_old.pkl": trained(algorithm, seed=1)[1]}
    write_files(Path("run"), {agent: model, statistics: own, **others})
    assert chosen("run") == f"run/{statistics}"
    assert f"normalisation statistics from run/{statistics}" in capsys.readouterr().err


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_evidence_outweighs_names(algorithm):
    (a, for_a), (b, for_b) = trained(algorithm), trained(algorithm, seed=1)
    write_files(Path("run"), {"a.zip": a, "b.zip": b, "a_vecnormalize.pkl": for_b, "b_vecnormalize.pkl": for_a})
    assert [chosen("run/a"), chosen("run/b")] == ["run/b_vecnormalize.pkl", "run/a_vecnormalize.pkl"]


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_another_seeds_statistics_are_left_unless_named(algorithm, capsys):
    write_files(Path("run"), {"a.zip": trained(algorithm)[0], "vecnormalize.pkl": trained(algorithm, seed=1)[1]})
    assert chosen("run") is None
    assert "doesn't give the agent's last observation" in capsys.readouterr().err
    assert chosen("run", statistics="vecnormalize.pkl") == "run/vecnormalize.pkl"


@pytest.mark.parametrize("env", ["CartPole-v1", "MountainCar-v0", "Pendulum-v1"])
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_an_agent_that_was_never_normalised_takes_none(algorithm, env):
    plain = trained(algorithm, env="CartPole-v1", normalize=False)[0]
    write_files(Path("run"), {"plain.zip": plain, "vecnormalize.pkl": trained(env=env, steps=96)[1]})
    assert zoo.migrate("run", "new.zip")["statistics"] is None
    assert zoo.inspect("new.zip")["normalization"] is None
    if algorithm is PPO or env != "CartPole-v1":
        with pytest.raises(zoo.ZooError, match="can't belong"):
            resolve("run", statistics="run/vecnormalize.pkl")


def test_the_count_decides_once_the_env_has_been_used_again():
    files = {"m.zip": trained()[0], "norm1.pkl": trained(seed=1, steps=96)[1], "norm2.pkl": trained()[1]}
    write_files(Path("run"), {name: used_later(raw) if "norm" in name else raw for name, raw in files.items()})
    assert chosen("run") == "run/norm2.pkl"


def test_a_tie_lists_the_candidates_and_the_flag_settles_it(zoo_cli):
    one, other = used_later(trained()[1]), used_later(trained(seed=1)[1])
    write_files(Path("run"), {"m.zip": trained()[0], "norm_x.pkl": one, "norm_y.pkl": other})
    refused = zoo_cli("migrate", "run", "-o", "new.zip")
    assert refused.status == 2
    assert "run/norm_x.pkl or run/norm_y.pkl" in refused.stderr
    assert [finding["code"] for finding in zoo.inspect("run")["findings"]] == ["ambiguous-statistics"]
    assert chosen("run", statistics="none") is None

    assert zoo_cli("migrate", "run", "-o", "new.zip", "--statistics", "run/norm_y.pkl").status == 0
    sealed = resolve("new.zip").read().statistics
    np.testing.assert_array_equal(sealed.obs_rms.mean, pickle.loads(other).obs_rms.mean)
    with pytest.raises(zoo.ZooError, match="Leave out --statistics"):
        resolve("new.zip", statistics="run/norm_x.pkl")
    with pytest.raises(zoo.ZooError, match=r"Did you mean norm_"):
        resolve("run", statistics="norm_z.pkl")


def test_every_command_takes_the_flag_that_a_tie_asks_for(zoo_cli, hub):
    one, other = used_later(trained()[1]), used_later(trained(seed=1)[1])
    files = {"m.zip": trained()[0], "norm_x.pkl": one, "norm_y.pkl": other}
    write_files(Path("run"), files | {"m_64_steps.zip": trained()[0]})
    each = ["--statistics", "run/norm_x.pkl", "--statistics", "run/norm_y.pkl", "--json"]
    play = ["--env", "Pendulum", "--env-kwargs", "max_episode_steps:20", "--episodes", 2]
    assert zoo_cli("diff", "run", "run", *each).json["same_statistics"] is False
    assert zoo_cli("compare", "run", "run", *play, *each).json["agents"][1]["difference"]["mean"] != 0
    assert zoo_cli("eval", "run", "--load-last-checkpoint", *play, *each[2:]).status == 0
    hub.add("me/tie", files)
    assert zoo_cli("pull", "me/tie", "-o", "copy", "--statistics", "norm_y.pkl").status == 0
    assert Path(chosen("copy")).read_bytes() == other


def test_a_best_checkpoint_under_any_name_takes_its_runs_statistics_but_not_its_buffer():
    final, statistics = trained(steps=96)
    files = {"ppo_best.zip": trained()[0], "ppo_final.zip": final, "ppo_norm.pkl": statistics}
    write_files(Path("run"), files | {"replay_buffer.pkl": b""})
    assert chosen("run/ppo_best") == "run/ppo_norm.pkl"
    assert resolve("run/ppo_best").companions.replay_buffer is None


def test_a_neighbouring_projects_statistics_are_left_alone(capsys):
    theirs = {"b/best/best_model.zip": trained(seed=1)[0], "b/ppo_norm.pkl": used_later(trained(seed=1)[1])}
    write_files(Path("models"), {"ppo_a/ppo.zip": trained()[0], **theirs})
    assert chosen("models/ppo_a") is None
    assert capsys.readouterr().err == ""


def test_one_file_for_two_agents_goes_only_to_its_own():
    (a, _), (b, for_b) = trained(), trained(seed=1, steps=96)
    write_files(Path("run"), {"a.zip": a, "b.zip": b, "vecnormalize.pkl": for_b})
    assert chosen("run/b") == "run/vecnormalize.pkl"
    with pytest.raises(zoo.ZooError, match="--statistics FILE"):
        resolve("run/a")


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_a_callbacks_checkpoints_take_their_own_or_the_nearest(algorithm):
    venv = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    model = tiny(algorithm, venv)
    model.learn(96, CheckpointCallback(32, "run/checkpoints", save_vecnormalize=True)).save("run/final")
    venv.save("run/vecnormalize.pkl")
    for steps in (32, 64, 96):
        own = f"run/checkpoints/rl_model_vecnormalize_{steps}_steps.pkl"
        assert chosen(f"run/checkpoints/rl_model_{steps}_steps") == own
    Path("run/checkpoints/rl_model_vecnormalize_32_steps.pkl").unlink()
    assert chosen("run/checkpoints/rl_model_32_steps") == "run/checkpoints/rl_model_vecnormalize_64_steps.pkl"
    assert chosen("run") == "run/vecnormalize.pkl"


@functools.cache
def whole_run(algorithm, seed, steps, normalize):
    """The bytes of its periodic checkpoints, of the statistics saved with each, of its final zip and statistics."""
    venv = make_vec_env("Pendulum-v1", seed=seed)
    venv, early = VecNormalize(venv) if normalize else venv, {}

    def save(*_):
        if model.num_timesteps % 48 == 0:
            early[model.num_timesteps] = saved(model), normalize and pickle.dumps(venv)
        return True

    model = tiny(algorithm, venv, seed)
    return early, saved(model.learn(steps, save)), normalize and pickle.dumps(venv)


def verdict(files):
    """What becomes of the first file, an agent, among the others."""
    folder = write_files(Path(f"project{len(list(Path().iterdir()))}/run"), files)
    try:
        return "used" if chosen(folder / next(iter(files))) else "ignored"
    except zoo.ZooError as error:
        return "asked" if "--statistics none" in str(error) else error


@pytest.mark.parametrize("length", [256, 400])
def test_no_early_checkpoint_that_was_never_normalised_takes_a_stray_file(length):
    (early, final, _), stray = whole_run(SAC, 0, 256, False), whole_run(SAC, 3, length, True)
    for steps, (agent, _) in early.items():
        periodic, own_name = f"m_{steps}_steps.zip", f"m_vecnormalize_{steps}_steps.pkl"
        assert verdict({periodic: agent, "vecnormalize.pkl": stray[2]}) == "asked"
        assert verdict({"best_model/best_model.zip": agent, "vecnormalize.pkl": stray[2]}) == "asked"
        assert verdict({periodic: agent, "final.zip": final, "vecnormalize.pkl": stray[2]}) == "ignored"
        assert verdict({periodic: agent, own_name: stray[0][steps][1]}) == "ignored"


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_an_early_checkpoint_takes_its_runs_file_by_layout_or_evidence(algorithm):
    (early, final, own), other = whole_run(algorithm, 0, 256, True), whole_run(algorithm, 3, 400, True)[2]
    best = {"best_model/best_model.zip": early[192][0]}
    assert verdict(best | {"vecnormalize.pkl": own}) == "used"
    assert verdict(best | {"walker_norm.pkl": own}) == "used"
    assert verdict(best | {"walker_norm.pkl": other}) == "asked"
    assert verdict(best | {"final.zip": final, "other.zip": trained(PPO)[0], "vecnormalize.pkl": own}) == "used"
    same_length = whole_run(algorithm, 3, 256, True)[2]
    assert verdict(best | {"final.zip": final, "vecnormalize.pkl": same_length}) == "ignored"


def test_statistics_that_a_callback_saved_with_an_off_policy_agent_are_proven(capsys):
    agent, own = whole_run(SAC, 0, 256, True)[0][48]
    assert verdict({"a.zip": agent, "b.zip": trained(SAC)[0], "b_norm.pkl": own}) == "used"
    assert "it gives the agent's last observation" in capsys.readouterr().err


def test_an_off_policy_zip_can_show_that_its_statistics_are_missing():
    venv = VecNormalize(make_vec_env("MountainCar-v0", seed=0))
    tiny(DQN, venv).learn(64).save(write_files(Path("a"), {"notes": ""}) / "m")
    write_files(Path("b"), {"m.zip": trained(DQN, env="MountainCar-v0", normalize=False)[0]})
    assert [resolve(folder).read().lacks_statistics for folder in "ab"] == [True, False]


@pytest.mark.parametrize("first", [True, False])
def test_the_statistics_show_when_frames_were_stacked(first):
    venv = make_vec_env("Pendulum-v1", seed=0)
    normalized = VecNormalize(VecFrameStack(venv, 2) if first else venv)
    model = tiny(PPO, normalized if first else VecFrameStack(normalized, 2)).learn(16)
    config = {"config.yml": CONFIG + "frame_stack: 2\n"} if first else {}
    write_files(Path("run"), {"m.zip": saved(model), "norm.pkl": pickle.dumps(normalized), **config})
    recipe = resolve("run").read().manifest.recipe
    assert recipe["frame_stack"] == 2
    assert recipe.get("stack_before_normalize", False) == first


def test_a_repo_is_paired_like_a_folder_and_pulled_without_anothers_statistics(hub):
    (a, for_a), (b, for_b) = trained(), trained(seed=1)
    hub.add("me/two", {"best/a.zip": a, "best/b.zip": b, "vecnorm.pkl": for_a, "best/vecnormalize.pkl": for_b})
    assert resolve("hf://me/two/best/a.zip").companions.statistics.read_bytes() == for_a
    assert (
        resolve("hf://me/two/best/a.zip", statistics="best/vecnormalize.pkl").companions.statistics.read_bytes()
        == for_b
    )
    assert [path.name for path in zoo.pull("hf://me/two/best/a.zip", "copy").glob("*.pkl")] == ["vecnorm.pkl"]
    assert chosen("copy") == "copy/vecnorm.pkl"


def test_a_zip_without_its_suffix_is_found(hub):
    files = {"ppo_lr0.01": stock_zip(7), "notes": "text"}
    hub.add("me/agent", files)
    write_files(Path("run"), files | {"best_model.zip": stock_zip(3), "ppo_lr0.01.zip.part": stock_zip(1)})
    assert [resolve(source).read().num_timesteps for source in ("run", "me/agent")] == [7, 7]


@pytest.mark.parametrize(
    ("files", "buffer"),
    [
        (["sac_final.zip", "sac_replay_buffer.pkl"], "sac_replay_buffer.pkl"),
        (["sac_final.zip", "buffer.pkl"], "buffer.pkl"),
        (["sac_final.zip", "td3_final.zip", "buffer_sac.pkl", "buffer_td3.pkl"], "buffer_sac.pkl"),
        (["sac_final.zip", "td3_final.zip", "buffer.pkl"], None),
        (["sac_final.zip", "sac_100_steps.zip", "sac_replay_buffer_100_steps.pkl"], None),
        (["sac_100_steps.zip", "sac_replay_buffer.pkl"], None),
        (["models/sac.zip", "buffers/sac_buffer.pkl"], "sac_buffer.pkl"),
        (["download/sac.zip", "sac_buffer.pkl"], None),
    ],
)
def test_a_buffer_is_taken_where_the_names_single_it_out(files, buffer):
    write_files(Path("run"), {name: stock_zip() if name.endswith(".zip") else b"" for name in files})
    found = resolve(f"run/{files[0]}").companions.replay_buffer
    assert (found and found.name) == buffer


def test_links_out_of_a_folder_are_not_followed(capsys):
    private = {"m.zip": trained()[0], "vecnormalize.pkl": trained()[1], "args.yml": ARGS, "replay_buffer.pkl": b""}
    write_files(Path("private"), private)
    write_files(Path("a/run"), {"m.zip": trained()[0]})
    for name in list(private)[1:]:
        Path("a/run", name).symlink_to(Path("private", name).resolve())
    companions = resolve("a/run").companions
    assert companions.statistics is None
    assert companions.args is None
    assert companions.replay_buffer is None
    assert "args.yml is ignored, since it links out of its folder" in capsys.readouterr().err

    Path("b").mkdir()
    Path("b/m.zip").symlink_to(Path("private/m.zip").resolve())
    with pytest.raises(zoo.ZooError, match="by a link"):
        resolve("b")
    assert resolve("b/m.zip").read().num_timesteps == 64


def test_nothing_is_written_through_a_link():
    write_files(Path("private"), {"file": "mine"})
    Path("run").mkdir()
    Path("run/file").symlink_to("../private/file")
    Path("run/resume").symlink_to("../private")
    with atomic(Path("run/file"), within=Path("run")) as partial:
        partial.write_text("new")
    with pytest.raises(zoo.ZooError, match="by a link"), atomic(Path("run/resume/file"), within=Path("run")):
        pass
    with pytest.raises(zoo.ZooError, match="resume leads out"):
        refuse_links(Path("run"))
    assert [path.read_text() for path in Path("private").iterdir()] == ["mine"]
