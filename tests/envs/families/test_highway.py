import gymnasium as gym
import pytest
from stable_baselines3 import A2C

import zoo

pytest.importorskip("highway_env")

PIXELS = {"type": "GrayscaleObservation", "observation_shape": (16, 8), "stack_size": 1, "weights": [0.3, 0.6, 0.1]}


def test_an_agent_that_would_be_blind_gets_no_score(monkeypatch):
    def make():
        return gym.make("highway-fast-v0", config={"observation": PIXELS, "vehicles_count": 1, "duration": 2})

    monkeypatch.setenv("SDL_VIDEODRIVER", "offscreen")
    model = A2C("MlpPolicy", make(), policy_kwargs={"net_arch": [4]}, seed=0)
    assert zoo.evaluate(model, env=make, episodes=1)["mean_length"] == 2
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with pytest.raises(zoo.ZooError, match="SDL_VIDEODRIVER=dummy"):
        zoo.evaluate(model, env=make, episodes=1)
