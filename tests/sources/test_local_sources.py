import io
import subprocess
import sys
import unicodedata
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.repos import CARD, huggingface_sb3_repo, rl_zoo_run, stock_statistics, stock_zip, write_files
from zoo.errors import ZooError
from zoo.sources.address import Address, is_safe_path, parse_address
from zoo.sources.local import find_sources
from zoo.sources.resolve import resolve
from zoo.sources.shipped import agent_records


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def other_zip():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("train.py", "")
    return content.getvalue()


@pytest.mark.parametrize(
    ("saved", "typed"),
    [
        ("m.zip", "m.zip"),
        ("m.zip", "m"),
        ("m.ZIP", "m"),
        ("m.zip.zip", "m"),
        ("m.zip.zip", "m.zip"),
        ("lr_0.001.zip", "lr_0.001"),
        ("me/agent.zip", "me/agent"),
        (unicodedata.normalize("NFD", "my modèle.zip"), "my modèle"),
    ],
)
def test_zip_suffix_is_optional(here, hub, saved, typed):
    write_files(here, {saved: stock_zip(7)})
    assert resolve(typed).read().num_timesteps == 7
    assert not hub.requests


def test_name_beside_a_folder_of_that_name_means_the_zip(here):
    write_files(here, {"m.zip": stock_zip(1), "m/events.out.tfevents": "", "n.zip": stock_zip(2)})
    write_files(here, {"n/best_model.zip": stock_zip(3)})
    assert [resolve(typed).read().num_timesteps for typed in ("m", "m/", "n", "n/")] == [1, 1, 2, 3]


def test_unzipped_checkpoint(here):
    zipfile.ZipFile(io.BytesIO(stock_zip(5))).extractall("ppo-CartPole-v1")
    for typed in ("ppo-CartPole-v1", "ppo-CartPole-v1/data", "."):
        checkpoint = resolve(typed).read()
        assert checkpoint.num_timesteps == 5
        assert checkpoint.manifest.env_id == "CartPole-v1"


@pytest.mark.parametrize("typed", ["logs/ppo/CartPole-v1_1", "logs/ppo/CartPole-v1_1/", "logs"])
def test_rl_zoo_run_folder(here, typed):
    run = write_files(Path("logs/ppo/CartPole-v1_1"), {**rl_zoo_run(), "code.zip": other_zip()})
    source = resolve(typed)
    checkpoint = source.read()
    assert source.run_dir == run
    assert source.path.name == "CartPole-v1.zip"
    assert source.companions.args.name == "args.yml"
    assert checkpoint.manifest.recipe["n_timesteps"] == 1000
    assert checkpoint.statistics is not None
    assert source.companions.replay_buffer.name == "replay_buffer.pkl"
    assert resolve(typed, load_best=True).read().num_timesteps == 700


def test_renamed_run_folder_keeps_its_companions(here):
    run = write_files(here / "the good one", rl_zoo_run())
    for typed in (run, run / "best_model.zip"):
        assert resolve(typed).companions.statistics == run / "CartPole-v1/vecnormalize.pkl"


def test_periodic_checkpoint_has_its_own_statistics_and_buffer(here, capsys):
    own = {"rl_model_vecnormalize_80_steps.pkl": stock_statistics(), "rl_model_replay_buffer_80_steps.pkl": b""}
    run = write_files(here / "CartPole-v1_1", rl_zoo_run() | own)
    source = resolve(run / "rl_model_80_steps")
    assert [source.companions.statistics.name, source.companions.replay_buffer.name] == list(own)
    assert source.run_dir is None
    assert not capsys.readouterr().err

    without = resolve(run / "rl_model_900_steps.zip").companions
    assert without.statistics.name == "vecnormalize.pkl"
    assert without.replay_buffer is None
    assert "no normalisation statistics of its own" in capsys.readouterr().err


def test_each_zip_in_a_folder_takes_the_statistics_named_for_it(here):
    write_files(here, {"a.zip": stock_zip(), "b.zip": stock_zip(), "a_vecnormalize.pkl": "", "vec_normalize_b.pkl": ""})
    assert [resolve(name).companions.statistics.name for name in "ab"] == ["a_vecnormalize.pkl", "vec_normalize_b.pkl"]


def test_whole_zip_takes_no_stray_statistics(here, zoo_cli):
    write_files(here, {"old/m.zip": stock_zip(), "new/vec_normalize.pkl": stock_statistics()})
    assert zoo_cli("migrate", "old/m.zip", "-o", "new/m.zip").status == 0
    assert resolve("new").read().statistics is None


def test_another_programs_config_is_not_a_companion(here):
    write_files(here, {"m.zip": stock_zip(), "config.yml": "theme: dark\n", "README.md": "# Project\n"})
    companions = resolve("m").companions
    assert companions.config is None
    assert companions.env_id is None


def test_unfinished_run_falls_back_in_order(here, capsys):
    files = rl_zoo_run() | {"resume/000000000950.zip": stock_zip(950), "resume/000000000990.zip": stock_zip(990)[:-99]}
    run = write_files(here / "CartPole-v1_1", files)
    (run / "CartPole-v1.zip").unlink()
    source = resolve(run, for_training=True)
    assert source.path == source.resume_point == run / "resume/000000000950.zip"
    assert "000000000990.zip is damaged" in capsys.readouterr().err
    for expected in ("resume/000000000950.zip", "rl_model_900_steps.zip", "rl_model_80_steps.zip", "best_model.zip"):
        assert resolve(run).path == run / expected
        assert "no final checkpoint" in capsys.readouterr().err
        (run / expected).unlink()
    with pytest.raises(ZooError, match="holds no checkpoint"):
        resolve(run)


def test_plain_sb3_project_with_a_folder_for_each_callback(here):
    saved = {"final/ppo.zip": 3, "best/best_model.zip": 2, "checkpoints/ppo_1_steps.zip": 1}
    write_files(here / "out", {name: stock_zip(steps) for name, steps in saved.items()})
    assert resolve("out").read().num_timesteps == 3
    assert resolve("out", load_best=True).read().num_timesteps == 2
    assert resolve("out/checkpoints").read().num_timesteps == 1


def test_several_candidates_are_listed(here):
    write_files(here / "out", {"a.zip": stock_zip(), "b\x1b[2J.zip": stock_zip(), "code.zip": other_zip()})
    with pytest.raises(ZooError, match="several") as error:
        resolve("out")
    assert str(error.value).splitlines()[1:] == ["  out/a.zip", "  out/b\\x1b[2J.zip"]
    with pytest.raises(ZooError, match="Leave out --load-best"):
        resolve("out", load_best=True)


def test_find_sources_counts_a_run_once(here):
    write_files(here / "logs/CartPole-v1_1", rl_zoo_run())
    write_files(here / "logs/clone", huggingface_sb3_repo())
    write_files(here / "logs", {"a.zip": stock_zip(), "broken.zip": b"", "__MACOSX/._a.zip": b"", "._a.zip": b""})
    (here / "logs/loop").symlink_to(here / "logs")
    found = [path.as_posix() for path in find_sources(Path("logs"))]
    assert found == ["logs/a.zip", "logs/broken.zip", "logs/CartPole-v1_1", "logs/clone/my agent [1].zip"]


@pytest.mark.parametrize(
    ("name", "env_id"),
    [
        ("ppo-LunarLander-v2.zip", "LunarLander-v2"),
        ("PPO_CartPole-v1_seed3 (1).zip", "CartPole-v1"),
        ("Pendulum-v0_2/model.zip", "Pendulum-v0"),
        ("dqn-ALE-Pong-v5.zip", "ALE/Pong-v5"),
        ("dqn_ALE_Pong-v5.zip", "ALE/Pong-v5"),
        ("dqn-ALE/Pong-v5.zip", "ALE/Pong-v5"),
        ("sac-PyFlyt-QuadX-Hover-v2.zip", "PyFlyt/QuadX-Hover-v2"),
        ("sac-dm_control-cartpole-swingup-v0.zip", "dm_control/cartpole-swingup-v0"),
        ("ppo-MiniGrid-Empty-5x5-v0.zip", "MiniGrid-Empty-5x5-v0"),
        ("PPO-v2.zip", None),
        ("model-v2.zip", None),
        ("ppo_cartpole.zip", None),
    ],
)
def test_env_id_from_a_name(here, name, env_id):
    write_files(here, {name: stock_zip()})
    assert resolve(name).companions.env_id == env_id


@pytest.mark.parametrize(
    ("card", "env_id"),
    [
        (CARD, "CartPole-v1"),
        (("\ufeff" + CARD.replace("\n", "\r\n")), "CartPole-v1"),
        (CARD.encode("utf-16"), "CartPole-v1"),
        ("---\nlibrary_name: stable-baselines3\ntags: [rl, ALE/Pong-v5]\n---\n", "ALE/Pong-v5"),
        (CARD.replace("CartPole-v1", "ALE-Pong-v5"), "ALE/Pong-v5"),
        (CARD.replace("CartPole-v1", "'$(touch x)'"), "Acrobot-v1"),
        ("---\ntags: [\n---\n", "Acrobot-v1"),
        ("---\nmodel-index: [3, {results: {task: 1}}]\ntags: {}\n---\n", "Acrobot-v1"),
    ],
)
def test_card_names_the_env_before_the_file_does(here, card, env_id):
    write_files(here, {"ppo-Acrobot-v1.zip": stock_zip(), "README.md": card})
    assert resolve(".").companions.env_id == env_id


@pytest.mark.parametrize(
    "typed", ["modle.zip", "logs/ppo/CartPole-v1_9", "./me/agent", "me/a.zip", Path("me/a"), "a" * 300]
)
def test_missing_path_is_not_taken_to_the_hub(here, hub, typed):
    write_files(here, {"model.zip": stock_zip()})
    with pytest.raises(ZooError, match="no file or folder") as error:
        resolve(typed)
    assert ("Did you mean model.zip?" in str(error.value)) == (typed == "modle.zip")
    assert not hub.requests


def test_shipped_agent(here, monkeypatch):
    write_files(here, {"checkpoints/ppo/CartPole-v1.zip": stock_zip(9)})
    monkeypatch.setattr("zoo.sources.shipped.shipped_folder", lambda name: here / name)
    for typed in ("zoo:ppo/CartPole", "ZOO:PPO/cartpole-v1"):
        assert resolve(typed).read().num_timesteps == 9
    for typed in ("zoo:ppo/CartPol", "zoo:ppo/CartPole-v0", "zoo:../checkpoints/ppo/CartPole"):
        with pytest.raises(ZooError, match="Choose from zoo:ppo/CartPole-v1"):
            resolve(typed)


def test_an_env_alone_names_its_best_shipped_agent():
    records = [record for record in agent_records() if record["env"] == "Pendulum-v1"]
    best = max(records, key=lambda record: record["mean_reward"])
    assert len(records) > 1
    assert resolve("zoo:pendulum").path == resolve("zoo:Pendulum-v1").path == resolve(best["source"]).path


def test_local_source_needs_no_heavy_import(here):
    write_files(here, huggingface_sb3_repo())
    script = (
        "import sys, zoo.sources.resolve as r; r.resolve('.'); print({'huggingface_hub', 'torch'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("text", "revision", "file"),
    [
        ("me/a.1", None, None),
        ("hf://me/a.1/", None, None),
        ("hf://models/me/a.1@v2", "v2", None),
        ("hf://me/a.1@refs/pr/3/runs/m.zip", "refs/pr/3", "runs/m.zip"),
        ("hf://me/a.1@fix%2Flr/m", "fix/lr", "m"),
        ("huggingface.co/me/a.1", None, None),
        ("https://huggingface.co/me/a.1.git", None, None),
        ("https://hf.co/me/a.1/tree/main", "main", None),
        ("https://huggingface.co/me/a.1/blob/v2/my%20agent.zip", "v2", "my agent.zip"),
        ("https://huggingface.co/me/a.1/resolve/main/m.zip?download=true", "main", "m.zip"),
    ],
)
def test_addresses(text, revision, file):
    address = parse_address(text)
    assert address == Address("me/a.1", revision, file) == parse_address(str(address))


@pytest.mark.parametrize(
    "text",
    [
        "hf://me",
        "hf://me/a@",
        "hf://me/a@..%2F..%2Fx",
        "hf://me/a/../../x.zip",
        "hf://me/a/b\\..\\x.zip",
        "hf://me/a;ls",
        "hf://datasets/me/a",
        "https://huggingface.co.invalid/me/a",
        "ftp://huggingface.co/me/a",
    ],
)
def test_bad_addresses(text):
    with pytest.raises(ZooError):
        parse_address(text)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.sampled_from(["", "hf://me/a", "https://hf.co/me/a/blob/", "https://"]),
    st.text("a./@%2FfeE\\:[\n\0", max_size=12),
)
def test_an_address_never_leaves_its_repo(start, rest):
    try:
        address = parse_address(start + rest)
    except ZooError:
        return
    for part in filter(None, (address.repo_id, address.revision, address.file)):
        assert is_safe_path(part)
        assert Path("/cache", part).resolve().is_relative_to("/cache")


def test_every_real_run_folder(shared):
    runs = find_sources(shared / "checkpoints/rl-zoo")
    assert len(runs) == len(list(shared.glob("checkpoints/rl-zoo/*/*_1")))
    for run in runs:
        assert resolve(run).read().manifest.env_id == run.name.removesuffix("_1")
