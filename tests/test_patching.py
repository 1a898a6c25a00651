import copy
import pickle

import gymnasium as gym
from stable_baselines3 import PPO

from zoo.patching import is_patch, patched, unpatched_vars


def test_a_copy_made_meanwhile_has_no_patch():
    env = gym.make("CartPole-v1")
    with patched(env, step=lambda _: "outer"), patched(env, step=lambda _: "inner"):
        for duplicate in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
            assert vars(duplicate).keys() == unpatched_vars(env).keys()
        assert env.step(0) == "inner"
    assert not vars(env).keys() & {"step", "__getstate__"}


def test_a_zip_saved_meanwhile_has_no_patch(tmp_path):
    model = PPO("MlpPolicy", "CartPole-v1")
    with patched(model, train=lambda: None):
        model.save(tmp_path / "model")
    assert vars(PPO.load(tmp_path / "model")).keys().isdisjoint({"train", "__getstate__", "_excluded_save_params"})


def test_what_the_user_puts_over_a_patch_stays():
    env = gym.make("CartPole-v1")
    with patched(env, step=print):
        assert is_patch(env, "step")
        env.step = len
        assert not is_patch(env, "step")
    assert env.step is len
