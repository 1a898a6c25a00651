"""What ending a round of `zoo.learn` costs, early and late in a run of a thousand rounds.

python -m benchmarks.rounds
"""

import contextlib
import io
import statistics
import tempfile
import time
from collections.abc import Callable

from stable_baselines3 import PPO

import zoo

ROUNDS, STEPS, WINDOW = 1000, 64, 50


def milliseconds(learn: Callable[[PPO], object]) -> list[float]:
    """Of each round of a 64x64 PPO."""
    model, times = PPO("MlpPolicy", "CartPole-v1", n_steps=STEPS, n_epochs=1, seed=0, device="cpu"), []
    with contextlib.redirect_stderr(io.StringIO()):
        for _ in range(ROUNDS):
            began = time.perf_counter()
            learn(model)
            times.append(1000 * (time.perf_counter() - began))
    return times


if __name__ == "__main__":
    print(f"| a round of {STEPS} steps | first {WINDOW} | last {WINDOW} of {ROUNDS:,} |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        calls: dict[str, Callable[[PPO], object]] = {
            "`zoo.learn`": lambda model: zoo.learn(model, STEPS, folder=folder, reset_num_timesteps=False),
            "`zoo.learn`, run again": lambda model: zoo.learn(model, STEPS, folder=folder, reset_num_timesteps=False),
            "`model.learn`": lambda model: model.learn(STEPS, reset_num_timesteps=False),
        }
        for name, call in calls.items():
            times = milliseconds(call)
            first, last = statistics.median(times[:WINDOW]), statistics.median(times[-WINDOW:])
            print(f"| {name} | {first:.0f} ms | {last:.0f} ms |", flush=True)
