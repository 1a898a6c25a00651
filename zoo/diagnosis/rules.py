"""The findings about training. docs/diagnosis.md lists the thresholds, and credits the sources.

A symptom that sound runs also show counts only in a run that has had its time and is still bad.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from zoo.checkpoint.findings import Finding
from zoo.checkpoint.normalization import spaces_by_key
from zoo.diagnosis import columns
from zoo.diagnosis.evidence import Evidence
from zoo.diagnosis.progress import (
    LEAST_STEPS,
    first_and_last,
    has_fallen,
    has_had_time,
    has_stalled,
    is_bad,
    is_good,
    learns_from_discount,
    median,
    peak,
    recent,
)
from zoo.diagnosis.remedies import STEPS, TIME_LIMIT, command, normalizing, train_again
from zoo.notes import withheld
from zoo.recipes.known_envs import ids_of_game
from zoo.recipes.lookup import changed_keys, shipped_recipe
from zoo.recipes.values import uses_her
from zoo.run_folder import layout

FIRST_STEP = 2000  # no finding comes sooner


def diagnose(run: Evidence) -> list[Finding]:
    """Causes come before what may follow from them."""
    with np.errstate(all="ignore"):
        return [finding for rule in _RULES if (finding := rule(run))]


def _is_cut_short(run: Evidence) -> bool:
    """Whether it is a shipped recipe with far fewer steps, so that it may not have found a sparse reward yet."""
    manifest = run.checkpoint.manifest
    if not (manifest and manifest.env_id) or manifest.env_kwargs:
        return False
    with withheld():
        shipped = shipped_recipe(manifest.algorithm, manifest.env_id, is_atari=bool(ids_of_game(manifest.env_id))) or {}
    is_same = set(changed_keys(manifest.recipe, shipped)) <= {STEPS}
    return is_same and run.steps - run.start < min(shipped.get(STEPS, 0) / 2, 1e6)


def _progress(run: Evidence) -> str:
    if len(run.returns.values) < 8:
        return ""
    first, last = first_and_last(run)
    good = "" if run.good_return is None else f", and a shipped agent earns {_number(run.good_return)}"
    return f" Episodes earned {_number(first.mean())} at first and {_number(last.mean())} of late{good}."


def _number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def _peak_rate(run: Evidence) -> float:
    return float(run["train/learning_rate"].values.max(initial=0)) or run.setting("learning_rate", 1e-3)


def _reward_sizes(run: Evidence) -> tuple[np.ndarray, float]:
    """The usual size of a step's reward along the run, and the largest, as the agent gets them.

    A monitor has the rewards from before any wrapper, and shows only their sum.
    """
    if len(usual := run[columns.REWARD_MEAN].values):
        return usual, float(run[columns.REWARD_MAX].values.max(initial=0))
    changers = re.search("Reward|Atari", str([run.recipe.get("env_wrapper"), run.recipe.get("vec_env_wrapper")]))
    if changers or run.normalizes("norm_reward") or run.setting("reward_scale", 1) != 1 or not len(run.lengths):
        return np.zeros(0), np.nan
    returns = np.abs(run.returns.values)
    return returns / run.lengths, float(returns.max())


def _no_episode_ends(run: Evidence) -> Finding | None:
    done, n_envs = run.steps - run.start, max(run.setting("n_envs", 1), 1)
    has_episodes = len(run.lengths) or len(run["rollout/ep_rew_mean"].values) or run.buffered_episodes
    if has_episodes or not run.has_monitors or run.checkpoint.algorithm == "ars":
        return None
    is_atari = ids_of_game(run.about.env_id or "") or re.search("Atari|ALE/", f"{run.recipe}{run.about.env_id}")
    each, least = done / n_envs, 2000 if done >= 16_000 else LEAST_STEPS
    is_sure = run.has_ended or each >= 100_000 or (each >= LEAST_STEPS and 2 * done >= run.planned - run.start)
    if not is_sure or each < (30_000 if is_atari else least):  # a game may last 27,000 steps
        return None
    limits = re.findall(rf"{TIME_LIMIT}': (\d{{1,12}})", str([run.recipe, run.about.args]))
    if any(int(limit) * n_envs <= 3 * (run.planned - run.start) for limit in limits):  # it is yet to come
        return None
    advice = "Have the env's step return terminated or truncated, or give it a time limit"
    return Finding(
        "no-episode-ends",
        f"No episode has ended in {each:,.0f} steps of each env, so there is no return to show, and the agent has "
        "seen only one start.",
        train_again(run, advice, {TIME_LIMIT: int(max(200, min(1000, each // 5000 * 100)))}),
    )


def _no_reward_signal(run: Evidence) -> Finding | None:
    returns, usual = run.returns.values, run[columns.REWARD_MEAN].values
    if len(returns) < 20 or not has_had_time(run, 100_000 if uses_her(run.recipe) else 10_000, share=0.7):
        return None
    earned, got = median(np.abs(returns)), recent(run, run[columns.REWARD_MAX], 0.5).max(initial=0)
    if (
        len(usual) >= 5 and not usual.any() and got < min(0.1, earned / 1000)
    ):  # the rest is the critic's, at time limits
        message = f"The agent gets only rewards of 0, though the env's own come to {_number(earned)} in size."
        return Finding("no-reward-signal", message, "Correct or remove the wrapper that changes the rewards.")
    everything = np.concatenate([returns, run["rollout/ep_rew_min"].values, run["rollout/ep_rew_max"].values])
    may_be_solved = is_good(run) or (run.is_continued and returns[0] and not run.good_return)
    if np.ptp(everything) > 1e-6 * earned or may_be_solved or learns_from_discount(run) or _is_cut_short(run):
        return None
    message = (
        f"Each of {len(returns):,} episodes sampled from {run.steps - run.start:,} steps has earned "
        f"{_number(returns[0])}, so nothing tells the agent which actions are better."
    )
    changes: dict[str, Any] = normalizing(run, norm_obs=True, norm_reward=True) | {STEPS: 5 * (run.planned - run.start)}
    if "exploration_fraction" in run.recipe:
        changes |= {"exploration_fraction": 0.2, "target_update_interval": 500, "learning_rate": 1e-3}
    elif not run.is_off_policy and "ent_coef" in run.recipe:
        changes["ent_coef"] = max(run.setting("ent_coef", 0), 0.01)
    advice = (
        "Check the reward that the env's step returns. If the goal is only hard to reach, reward progress towards it, "
        "or explore for longer"
    )
    return Finding("no-reward-signal", message, train_again(run, advice, changes))


def _are_small(run: Evidence, usual: np.ndarray, largest: float, steps: float) -> bool:
    """Whether a discounted return is tiny, and no rare reward, such as a goal's, is much larger."""
    if not run.is_off_policy and len(peaks := recent(run, run[columns.REWARD_MAX], 0.5)):
        largest = peaks.max()  # at first it holds the noise of the critic, which SB3 adds at a time limit
    is_unscaled = len(run.lengths) and median(np.abs(run.returns.values) / run.lengths) <= 10 * median(usual)
    if is_unscaled:  # the monitor may have seen a goal that the samples missed
        largest = max(largest, np.ptp(run.returns.values) * min(run.horizon / run.lengths.max(), 1))
    size = usual.max() * steps
    return bool(usual.max() < 0.01 and 0 < largest < max(0.02, 3 * size) and size < (1 if has_stalled(run) else 0.15))


def _reward_scale(run: Evidence) -> Finding | None:
    is_handled = run.normalizes("norm_reward") or run.recipe.get("normalize_value") or run.checkpoint.algorithm == "ars"
    if is_handled or run.steps - run.start < FIRST_STEP:
        return None
    (usual, largest), loss = _reward_sizes(run), median(recent(run, run["train/value_loss"], 0.5))
    steps = min(run.horizon, run.lengths.mean()) if len(run.lengths) else run.horizon
    size, explained = median(usual) * steps, median(recent(run, run["train/explained_variance"], 0.5))
    is_stalled = has_stalled(run)
    if np.isfinite(loss):
        is_lost = loss > (1e5 if is_stalled else 3e5) and not size < 1000
        is_large = not explained > 0.5 and (is_lost or (size > 5000 and loss > 1e4))
    else:
        is_large = size > (3000 if is_stalled else 2e4)
    copes = run.recipe.get("normalize_advantage") and explained > 0.5 and not is_stalled
    is_small = len(usual) >= 3 and has_had_time(run) and not copes and _are_small(run, usual, largest, steps)
    if not (is_large or is_small):
        return None
    message = f"The returns are too {'large' if is_large else 'small'} for the critic to fit."
    if np.isfinite(size):
        message += (
            f" A step's reward is about {_number(size / steps)} in size, and a discounted return {_number(size)}."
        )
    if is_large and np.isfinite(loss):
        fit = f", and the critic explains {max(explained, 0):.0%} of the variance" if np.isfinite(explained) else ""
        message += f" The value loss is {_number(loss)}{fit}."
    advice = "Scale the rewards to about 1, or normalise them"
    return Finding("reward-scale", message, train_again(run, advice, normalizing(run, norm_reward=True)))


def _observation_scale(run: Evidence) -> Finding | None:
    largest, checkpoint = run[columns.OBSERVATION_MAX].values, run.checkpoint
    is_normalized = run.normalizes("norm_obs") and "norm_obs_keys" not in str(run.recipe["normalize"])
    has_batch_norm = checkpoint.algorithm == "crossq"
    if not len(largest) or run.steps - run.start < FIRST_STEP or is_normalized or has_batch_norm:
        return None
    sizes = {
        columns.feature_name(name, spaces_by_key(checkpoint.observation_space)): size
        for name, series in run.columns.items()
        if name.startswith(columns.FEATURE)
        # A good controller keeps features near 0, so a small one counts only if it has always been so.
        and len(series.values) > (0.6 if (size := median(series.values)) > 1 else 0.95) * len(largest)
    }
    is_stalled, size = has_stalled(run), median(largest)
    is_stock = checkpoint.stock_policy and "features_extractor_class" not in run.policy_arguments
    if not (is_stock or is_stalled) or is_good(run):  # the user's own layers may scale them
        return None
    # A wide first layer has smaller weights. An off-policy network's ReLUs bear more than the others' tanh.
    width = checkpoint.observation_space.width if checkpoint.observation_space else 1
    limit = width**0.5 * ((60 if is_stalled else 200) if run.is_off_policy else (30 if is_stalled else 90))
    off = {name: each for name, each in sizes.items() if each > columns.LARGE} if size > limit else {}
    is_tiny = 0 < largest.max() < (0.03 if len(largest) >= 3 else 0.003 * is_stalled)  # one may be small by chance
    has_few = width <= columns.FEW or (is_stalled and np.ptp(run.returns.values) > 0)
    if is_tiny or (has_few and len(largest) >= 3 and has_had_time(run)):
        off |= {name: each for name, each in sizes.items() if each < columns.SMALL}
    if not (off or is_tiny or size > limit):
        return None
    changes = normalizing(run, norm_obs=True, norm_reward=run.normalizes("norm_reward") or bool(_reward_scale(run)))
    listed = ", ".join(f"feature {name} is about {_number(each)}" for name, each in off.items())
    advice = "Scale them in the env, or normalise them"
    if min(size, *off.values(), 1) < 1e-4:  # it divides by no less than the root of its epsilon
        advice = "Scale them in the env. VecNormalize can hardly enlarge sizes below 0.0001, but you can try it"
    return Finding(
        "observation-scale",
        "The observations are far off scale, and nothing normalises them. A network learns best from sizes near 1, but "
        f"{listed or f'the largest feature is about {_number(size)}'}.",
        train_again(run, advice, changes),
    )


def _steps_too_large(run: Evidence) -> Finding | None:
    is_trpo = run.checkpoint.algorithm == "trpo"
    kl, clips = run.kl, run["train/clip_fraction"]
    if len(kl.values) < 4 or run.setting("ent_coef", 0) < 0 or is_good(run):  # as entropy vanishes, any step is large
        return None
    clipped = np.interp(kl.steps, clips.steps, clips.values) if len(clips.steps) else np.ones(len(kl.steps))
    is_over = (kl.values > 0.5) | ((kl.values > 0.1) & (clipped > 0.3))
    if run.is_continued:  # a leap spoils a trained agent, maybe before any episode has shown what it could do
        from_the_start = ((kl.values > 1) & (clipped > 0.3))[:4].any()
    else:
        from_the_start = is_over[: max(len(is_over) // 2, 4)].mean() > 0.5
    if not (from_the_start or (is_bad(run) and (kl.values.max() > 1 or is_over.mean() > 0.1))):
        return None
    worst, changes = int(kl.values.argmax()), {"target_kl": 0.01 if is_trpo else 0.03}
    if not is_trpo:
        changes["learning_rate"] = min(_peak_rate(run) / 3, 3e-4)
        changes |= {"clip_range": 0.2} if run.setting("clip_range", 0) > 0.3 else {}
    clipping = f", with {clipped[worst]:.0%} of the samples clipped" if len(clips.steps) else ""
    return Finding(
        "steps-too-large",
        f"The updates overshoot. Of {len(is_over)} that were sampled, {is_over.sum()} moved the policy by a KL "
        f"divergence above 0.1, where 0.02 is usual. The largest was {_number(kl.values[worst])}{clipping}."
        + _progress(run),
        train_again(run, "Take smaller steps", changes),
        step=int(kl.steps[is_over.argmax()]),
    )


def _entropy_collapse(run: Evidence) -> Finding | None:
    space, coefficient = run.checkpoint.action_space, run.setting("ent_coef", 0)
    if space is None or run.recipe.get("use_sde"):  # gSDE's noise is on the weights, so its size says little
        return None
    changes: dict[str, Any] = {"ent_coef": max(0.01, 3 * coefficient)}
    # The limits are for a run that is bad, and for one that has learnt nothing.
    if space.kind != "Box":
        series, limits, what = run.entropy, (0.04, 0.06), "entropy is {:.1%} of a random policy's"
    elif run.is_off_policy:
        series, limits = run.entropy, (-4.0 * space.width, -3.0 * space.width)
        what, changes = "entropy is {:.3g}, where " + f"{-space.width} is usual", {"ent_coef": "auto"}
        changes |= {"target_entropy": -space.width} if run.setting("target_entropy", 0) < -space.width else {}
    else:
        reach = min(float(np.mean(space.high - space.low)) / 2, 1)
        series, limits, what = run["train/std"], (0.03 * reach, 0.06 * reach), "actions' standard deviation is {:.2g}"
        if run.policy_arguments.get("log_std_init"):
            changes["policy_kwargs"] = {"log_std_init": 0}
    level = median(recent(run, series))
    is_penalized = coefficient < 0 and has_had_time(run) and not is_good(run)
    if not ((level < limits[0] and (is_penalized or is_bad(run))) or (level < limits[1] and has_stalled(run))):
        return None
    if run.checkpoint.algorithm == "trpo":  # it has no entropy bonus
        changes = {key: value for key, value in changes.items() if key != "ent_coef"} | {"target_kl": 0.005}
    elif _peak_rate(run) > 1e-3:
        changes["learning_rate"] = 7e-4 if run.checkpoint.algorithm == "a2c" else 3e-4
    why = "as its negative ent_coef rewards that" if coefficient < 0 else "and it plays badly"
    since = int(series.steps[(series.values < limits[1]).argmax()])
    return Finding(
        "entropy-collapse",
        f"The policy stopped exploring by step {since:,}, {why}. Its {what.format(level)}.{_progress(run)}",
        train_again(run, "Keep it exploring", changes),
        step=since,
    )


def value_limit(run: Evidence) -> float:
    """The size that no discounted sum of the rewards seen can reach, or NaN if those are unknown."""
    usual, largest = _reward_sizes(run)
    if not largest > 0 or not len(usual):
        return np.nan
    space, alphas = run.checkpoint.action_space, run["train/ent_coef"].values
    alpha = (alphas[0] if len(alphas) else run.setting("ent_coef", 1)) if "ent_coef" in run.recipe else 0
    bonus = alpha * (space.width if space else 1) * run.horizon  # a soft value includes the entropy
    # Large rewards that are rare, as at a goal, can't come at every step.
    return float(min(largest * run.horizon, 5 * (usual.max() * run.horizon + largest)) + bonus)


def _values_diverge(run: Evidence) -> Finding | None:
    values, limit, what = run.q_values, value_limit(run), "The Q-values are"
    if not len(values.values) or len(values.values) == 1 < len(run["train/td_error"].values):
        values, what = run["train/td_error"], "The Q-values' errors are"
    level = median(recent(run, values, 0.1))
    if not (run.is_off_policy and abs(level) > max((3 if is_bad(run) else 6) * limit, 10)):
        return None
    changes: dict[str, Any] = {"learning_rate": min(_peak_rate(run) / 2, 5e-4)}
    changes |= {"gamma": 0.99} if run.setting("gamma", 0) > 0.995 else {}
    if "exploration_fraction" in run.recipe:
        changes["target_update_interval"] = int(max(500, 2 * run.setting("target_update_interval", 0)))
    elif run.setting("tau", 0) > 0.01:
        changes["tau"] = 0.005
    return Finding(
        "values-diverge",
        f"{what} about {_number(level)}, though the rewards seen can't add up to more than {_number(limit)} in size."
        + _progress(run),
        train_again(run, "Let the targets move more slowly", changes),
        step=int(values.steps[(np.abs(values.values) > limit).argmax()]),
    )


def _checkpoint_scores(run: Evidence) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[Path | None]]:
    """Steps, scores, standard errors and files: of the evaluations, or else of training at each checkpoint."""
    folder, scores = run.about.folder, run.evaluations
    if len(scores.values) == len(run.evaluation_errors) > 0:
        best = path if (path := folder / layout.BEST_MODEL).is_file() else None
        return scores.steps, scores.values, run.evaluation_errors, [best] * len(scores.steps)
    saved = {step: path for path in layout.zips(folder) if (step := layout.periodic_steps(path))}
    if len(run.returns.values) < 40 or layout.round_files(folder):  # the task may get harder with each round
        saved = {}
    steps = np.array([*sorted(saved), run.steps] if saved else [], int)
    count = int(np.clip(len(run.returns.values) // 20, 10, 100))
    starts = np.clip(np.searchsorted(run.returns.steps, steps) - count // 2, 0, len(run.returns.values) - count)
    table = run.returns.values[starts[:, None] + np.arange(count)]
    return steps, table.mean(axis=1), table.std(axis=1) / np.sqrt(count), [saved.get(each) for each in steps]


def _lost_its_best(run: Evidence) -> Finding | None:
    steps, scores, errors, files = _checkpoint_scores(run)
    if len(scores) < 2 or not (np.isfinite([steps, scores]).all() and run.is_over and has_had_time(run, share=0)):
        return None
    scores = np.where(steps > run.start + run.setting("learning_starts", 0), scores, scores.min())
    ties = np.flatnonzero(scores == scores.max())
    best = ties[-1] if "engine" in run.about.args else ties[0]  # as zoo and SB3 keep best_model.zip
    first, last = first_and_last(run) if len(run.returns.values) else (scores[:1], scores[-1:])
    gain, loss = scores[best] - min(first.mean(), scores[0]), scores[best] - scores[-1]
    if run.is_continued:
        gain = max(gain, abs(scores[best]))
    elif scores[best] - first.mean() <= 2 * first.std():  # it was never much better than chance
        return None
    if loss <= max(0.5 * gain, 0.15 * abs(scores[best]), 4 * np.hypot(errors[best], errors[-1])):
        return None
    # A new policy's likeliest action is to do nothing, which may score well. That is nothing that it had learnt.
    if len(run.returns.values) and not run.is_continued and scores[best] - scores[0] < 0.2 * loss:
        has_learnt_it = 2 * peak(run).mean() > first.mean() + scores[best]
        if not (has_learnt_it or (has_fallen(run) and 4 * (peak(run).mean() - last.mean()) > loss)):
            return None
    # One lucky evaluation is no lost skill, as long as the training episodes have kept their level.
    before = run.returns.values[np.abs(run.returns.steps - steps[best]) < 0.1 * (run.steps - run.start)]
    is_alone = np.sort(scores)[-2] < scores[best] - 0.4 * gain and loss < 0.9 * gain
    if is_alone and last.mean() - first.mean() > 0.8 * (median(before) - first.mean()) > 0:
        return None
    file, kind = files[best], "in its last evaluation" if len(run.evaluations.values) else "in training"
    message = (
        f"It ends at {_number(scores[-1])} {kind}, well below the {_number(scores[best])} of "
        f"{file.name if file else 'the agent'} at step {steps[best]:,.0f}."
    )
    if file:
        remedy = f"Use that checkpoint in place of the last: `{command('eval', file)}`"
    else:
        remedy = train_again(run, "That agent was not kept. Take smaller steps", {"learning_rate": _peak_rate(run) / 3})
    return Finding("lost-its-best", message, remedy, file=file and str(file), step=int(steps[best]))


_RULES: tuple[Callable[[Evidence], Finding | None], ...] = (
    _no_episode_ends,
    _observation_scale,
    _reward_scale,
    _steps_too_large,
    _values_diverge,
    _entropy_collapse,
    _no_reward_signal,
    _lost_its_best,
)
CODES = tuple(rule.__name__.strip("_").replace("_", "-") for rule in _RULES)
