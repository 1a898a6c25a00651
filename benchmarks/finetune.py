"""Fine-tuning the shipped lander under wind, against training from scratch for as long.

python -m benchmarks.finetune
"""

import statistics
import tempfile

import zoo
from zoo.api import train

AGENT, STEPS, SEEDS, EPISODES = "zoo:ppo/LunarLander", 200_000, (1, 2, 3), 50
WIND = {"enable_wind": True, "wind_power": 20.0, "turbulence_power": 2.0}


def score(source: object) -> float:
    return zoo.evaluate(source, env_kwargs=WIND, episodes=EPISODES)["mean_reward"]


if __name__ == "__main__":
    print(f"as shipped: {score(AGENT):.0f}", flush=True)
    with tempfile.TemporaryDirectory() as logs:
        shared = {"n_timesteps": STEPS, "env_kwargs": WIND, "log_folder": logs, "eval_freq": -1, "progress": False}
        ways = {
            "fine-tuned": lambda seed: zoo.finetune(
                AGENT, seed=seed, hyperparams={"learning_rate": "lin_3e-4"}, **shared
            ),
            "from scratch": lambda seed: train("ppo", "LunarLander", seed=seed, **shared),
        }
        for name, run in ways.items():
            scores = [score(run(seed)) for seed in SEEDS]
            print(f"{name}: {statistics.mean(scores):.0f} ({', '.join(f'{each:.0f}' for each in scores)})", flush=True)
