"""A run's periodic evaluations and videos, and its best model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from zoo.agents.global_state import own_randomness
from zoo.envs.build import build_env, layer
from zoo.envs.statistics import statistics_of
from zoo.evaluation.scores import MAX_ENVS, Scores, score
from zoo.evaluation.video import RenderError, prepare_drawing, record_video
from zoo.files import atomic
from zoo.notes import note
from zoo.training.run import Run

_SEEDS = 2**31  # evaluations draw their seeds from here up, away from those that people and runs choose


class Examiner:
    """Each evaluation is seeded from the run's seed and the step, so it has no state but its results."""

    def __init__(self, run: Run, folder: Path, save: Callable[[Path], None], mark: dict[str, Any] | None) -> None:
        self.run, self.folder, self.save = run, folder, save
        self.episodes = run.options.eval_episodes or 10
        self.history = {int(step): Scores(*scores) for step, scores in (mark or {}).items()}
        self._envs: dict[str | None, VecEnv] = {}
        self._can_draw = True
        if mark is not None:
            self._write()

    @property
    def latest(self) -> dict[str, Any] | None:
        return self.history[max(self.history)].summary() if self.history else None

    def evaluate(self) -> dict[str, float]:
        """Score the model, keep it if it is the best, and return the values to log."""
        model = self.run.model
        scores = score(model, self._env(None), self.episodes, self._seed())
        summary = scores.summary()
        if all(summary["mean_reward"] >= np.mean(earlier.rewards) for earlier in self.history.values()):
            self.save(self.folder / "best_model.zip")
        self.history[model.num_timesteps] = scores
        self._write()
        keys = ("mean_reward", "min_reward", "max_reward", "success_rate")
        values = {f"eval/{key}": summary[key] for key in keys if summary[key] is not None}
        return values | {"eval/mean_ep_length": summary["mean_length"]}

    def film(self) -> None:
        path = self.folder / "videos" / f"{self.run.model.num_timesteps}_steps.gif"
        try:
            if self._can_draw:
                prepare_drawing(self.run.setup.id)
                record_video(self.run.model, self._env("rgb_array"), path, episodes=1, seed=self._seed())
        except RenderError as error:
            self._can_draw = False
            note(f"training goes on without videos. {error}")

    def mark(self) -> dict[str, Any]:
        return {str(step): [s.rewards, s.lengths, s.successes] for step, s in self.history.items()}

    def close(self) -> None:
        for venv in self._envs.values():
            venv.close()

    def _seed(self) -> int:
        return _SEEDS + ((self.run.manifest.seed or 0) * 1009 + self.run.model.num_timesteps) % 2**30

    def _env(self, render_mode: str | None) -> VecEnv:
        """A Gymnasium env, whatever the run trains on, that shares the run's statistics without updating them."""
        trained = self.run.model.get_vec_normalize_env()
        if render_mode not in self._envs:
            with own_randomness(0):  # an env's constructor may draw from a global generator
                self._envs[render_mode] = build_env(
                    self.run.setup,
                    n_envs=1 if render_mode else min(self.episodes, MAX_ENVS),
                    statistics=statistics_of(trained) if trained else None,
                    render_mode=render_mode,
                )
        frozen = layer(self._envs[render_mode], VecNormalize)
        if frozen and trained and trained.norm_obs:
            frozen.obs_rms = trained.obs_rms
        return self._envs[render_mode]

    def _write(self) -> None:
        """evaluations.npz, as SB3's EvalCallback writes it."""
        path = self.folder / "evaluations.npz"
        if not self.history:
            path.unlink(missing_ok=True)
            return
        scores = self.history.values()
        columns: dict[str, list[Any]] = {
            "results": [s.rewards for s in scores],
            "ep_lengths": [s.lengths for s in scores],
        }
        if any(s.successes for s in scores):
            columns["successes"] = [s.successes for s in scores]
        arrays: dict[str, Any] = {name: _rectangle(rows) for name, rows in columns.items()}
        with atomic(path) as partial:
            np.savez(partial, timesteps=np.array(list(self.history)), **arrays)


def _rectangle(rows: list[Any]) -> np.ndarray:
    """Rows differ in length when a resume changes --eval-episodes; the short ones are padded with NaN."""
    width = max(map(len, rows))
    return np.array([row + [np.nan] * (width - len(row)) for row in rows])
