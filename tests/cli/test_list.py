"""The catalogue and the agents in it."""

import runpy
from pathlib import Path

import pytest

import zoo
from zoo.sources.shipped import agent_records

ROOT = Path(__file__).parents[2]


def test_list_marks_the_recipes_that_have_a_score(zoo_cli):
    listed = zoo_cli("list", "--json").json
    measured = [recipe for recipe in listed["recipes"] if recipe["mean_reward"] is not None]
    assert 0 < len(listed["agents"]) == len(measured) < len(listed["recipes"])
    text = zoo_cli("list", "--algo", "PPO", "--env", "lunarlander").stdout
    assert ("zoo:ppo/LunarLander" in text, "LunarLander*" in text, "CartPole" in text) == (True, True, False)


def test_records_files_and_docs_agree():
    files = list((ROOT / "checkpoints").glob("*/*.zip"))
    assert {f"zoo:{path.parent.name}/{path.stem}" for path in files} == {r["source"] for r in agent_records()}
    assert sum(path.stat().st_size for path in files) <= 15e6
    table = runpy.run_path(str(ROOT / "scripts/publish_agents.py"))["table"]
    assert table(agent_records()) in (ROOT / "docs/agents.md").read_text(encoding="utf-8")
    for record in agent_records():
        found = zoo.inspect(record["source"])
        assert (found["env"], found["num_timesteps"]) == (record["env"], record["num_timesteps"])


@pytest.mark.slow
@pytest.mark.parametrize("record", agent_records(), ids=lambda record: record["source"])
def test_each_published_score_is_true(record):
    if record["env"].startswith("Panda"):
        pytest.importorskip("panda_gym")
    score = zoo.evaluate(record["source"], episodes=record["episodes"], seed=record["eval_seed"])
    # Exact on the machine that published it. Another processor rounds otherwise, and episodes then drift apart.
    noise = 3 * record["std_reward"] / record["episodes"] ** 0.5
    assert score["mean_reward"] == pytest.approx(record["mean_reward"], abs=noise + 0.01)
    assert score["success_rate"] == pytest.approx(record["success_rate"], abs=0.05)
