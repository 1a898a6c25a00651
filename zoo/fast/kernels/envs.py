"""Gymnasium's classic control envs, with its equations, its constants and its random numbers.

Each env has a row in each table. `states` holds its coordinates, then the length and the return of its open episode.
`generators` holds the four words of numpy's PCG64: the state and the increment, each with its high word first.
See O'Neill, "PCG: A Family of Simple Fast Space-Efficient Statistically Good Algorithms for Random Number Generation",
2014.
"""

from typing import Annotated, Any

import numpy as np

from zoo.envs.vec.ends import ENDING, FINAL_LENGTH, FINAL_OBSERVATION, FINAL_RETURN, RUNNING, TERMINATED, TRUNCATED
from zoo.fast.kernels.base import Matrix64, Vector, Vector64, clamp, f32, inlined, kernel

Observations = Annotated[Matrix64, "envs features"]
States = Annotated[Matrix64, "envs 6"]
Generators = Annotated[np.ndarray, "int64", 2, "envs 4"]

CART_POLE, PENDULUM, ACROBOT, MOUNTAIN_CAR, MOUNTAIN_CAR_CONTINUOUS = range(5)
COORDINATES, LENGTH, RETURN = 4, 4, 5
"""The columns of `states`."""

_PI = np.pi
_ROUNDER = 1.5 * 2**52
_PI_HIGH = float(np.float32(np.pi))
_PI_LOW = np.pi - _PI_HIGH + 1.2246467991473532e-16  # with what a float64 lacks of pi

u64 = np.uint64
_MULTIPLIER_HIGH, _MULTIPLIER_LOW = u64(0x2360ED051FC65DA4), u64(0x4385DF649FCCF645)
_HALF_WORD, _LOW_HALF = u64(32), u64(2**32 - 1)


@inlined
def _nearest(x: float) -> float:
    return (x + _ROUNDER) - _ROUNDER


_SINE_TERMS = tuple(1 / (n * (n + 1)) for n in range(20, 0, -2))
_COSINE_TERMS = tuple(1 / (n * (n - 1)) for n in range(20, 0, -2))


@inlined
def _sin_cos(x: float) -> tuple[float, float]:
    """By Taylor's series, to about 1e-16, so that no symbol is needed from a C library."""
    half_turns = _nearest(x * (1 / _PI))
    r = x - half_turns * _PI_HIGH - half_turns * _PI_LOW
    sine = cosine = 1.0
    for i in range(len(_SINE_TERMS)):
        sine, cosine = 1 - r * r * _SINE_TERMS[i] * sine, 1 - r * r * _COSINE_TERMS[i] * cosine
    sign = 1 - 2 * abs(half_turns - 2 * _nearest(half_turns / 2))
    return sign * r * sine, sign * cosine


@inlined
def _wrap(angle: float) -> float:
    return angle - 2 * _PI * _nearest(angle * (0.5 / _PI))


@inlined
def _high_word(a: Any, b: Any) -> Any:
    """Of the 128-bit product."""
    a_high, a_low, b_high, b_low = a >> _HALF_WORD, a & _LOW_HALF, b >> _HALF_WORD, b & _LOW_HALF
    middle = a_high * b_low + (a_low * b_low >> _HALF_WORD)
    return a_high * b_high + (middle >> _HALF_WORD) + ((middle & _LOW_HALF) + a_low * b_high >> _HALF_WORD)


@inlined
def _uniform(generator: np.ndarray, least: float, most: float) -> float:
    """`numpy.random.Generator.uniform` on PCG64 (O'Neill, 2014)."""
    high, low = u64(generator[0]), u64(generator[1])
    high = high * _MULTIPLIER_LOW + low * _MULTIPLIER_HIGH + _high_word(low, _MULTIPLIER_LOW) + u64(generator[2])
    low = low * _MULTIPLIER_LOW + u64(generator[3])
    high += u64(low < u64(generator[3]))
    generator[0], generator[1] = np.int64(high), np.int64(low)
    folded, turn = high ^ low, high >> u64(58)
    bits = folded >> turn | folded << (u64(64) - turn & u64(63))
    return least + (most - least) * (float(bits >> u64(11)) * 2.0**-53)


@inlined
def _cart_pole(state: np.ndarray, action: float, sutton_barto_reward: float) -> tuple[float, bool]:
    x, speed, angle, spin = state[0], state[1], state[2], state[3]
    sine, cosine = _sin_cos(angle)
    push = ((10.0 if action == 1 else -10.0) + 0.05 * spin * spin * sine) / 1.1
    turning = (9.8 * sine - cosine * push) / (0.5 * (4 / 3 - 0.1 * cosine * cosine / 1.1))
    state[0], state[1] = x + 0.02 * speed, speed + 0.02 * (push - 0.05 * turning * cosine / 1.1)
    state[2], state[3] = angle + 0.02 * spin, spin + 0.02 * turning
    fallen = abs(state[0]) > 2.4 or abs(state[2]) > 24 * _PI / 360
    return (-1.0 if fallen else 0.0) if sutton_barto_reward else 1.0, fallen


@inlined
def _pendulum(state: np.ndarray, action: float, gravity: float) -> tuple[float, bool]:
    angle, spin, torque = state[0], state[1], clamp(action, -2.0, 2.0)
    state[1] = clamp(spin + (1.5 * gravity * _sin_cos(angle)[0] + 3 * torque) * 0.05, -8.0, 8.0)
    state[0] = angle + state[1] * 0.05
    return -(_wrap(angle) * _wrap(angle) + 0.1 * spin * spin + 0.001 * torque * torque), False


@inlined
def _acrobot_accelerations(first: float, second: float, spin1: float, spin2: float, torque: float) -> Any:
    """Sutton and Barto's equations, for links of unit length, mass and moment of inertia."""
    sine, cosine = _sin_cos(second)
    d1, d2 = 3.5 + cosine, 1.25 + 0.5 * cosine
    phi2 = 4.9 * _sin_cos(first + second)[0]
    phi1 = -(0.5 * spin2 + spin1) * spin2 * sine + 14.7 * _sin_cos(first)[0] + phi2
    turning2 = (torque + d2 / d1 * phi1 - 0.5 * spin1 * spin1 * sine - phi2) / (1.25 - d2 * d2 / d1)
    return -(d2 * turning2 + phi1) / d1, turning2


@inlined
def _acrobot(state: np.ndarray, action: float) -> tuple[float, bool]:
    """One Runge-Kutta step of 0.2 seconds."""
    start = state[0], state[1], state[2], state[3]
    slope = 0.0, 0.0, 0.0, 0.0
    for ahead, weight in ((0.0, 1.0), (0.1, 2.0), (0.1, 2.0), (0.2, 1.0)):
        first, second = start[0] + ahead * slope[0], start[1] + ahead * slope[1]
        spin1, spin2 = start[2] + ahead * slope[2], start[3] + ahead * slope[3]
        turning1, turning2 = _acrobot_accelerations(first, second, spin1, spin2, action - 1)
        slope = spin1, spin2, turning1, turning2
        for i in range(4):
            state[i] += 0.2 / 6 * weight * slope[i]
    state[0], state[1] = _wrap(state[0]), _wrap(state[1])
    state[2], state[3] = clamp(state[2], -4 * _PI, 4 * _PI), clamp(state[3], -9 * _PI, 9 * _PI)
    raised = -_sin_cos(state[0])[1] - _sin_cos(state[0] + state[1])[1] > 1
    return 0.0 if raised else -1.0, raised


@inlined
def _drive(state: np.ndarray, force: float, goal: float, goal_speed: float) -> bool:
    """Move a mountain car, and tell whether it has arrived."""
    speed = clamp(state[1] + (force - 0.0025 * _sin_cos(3 * state[0])[1]), -0.07, 0.07)
    state[0] = clamp(state[0] + speed, -1.2, 0.6)
    state[1] = 0.0 if state[0] == -1.2 and speed < 0 else speed
    return state[0] >= goal and state[1] >= goal_speed


@inlined
def _advance(task: int, state: np.ndarray, action: float, option: float) -> tuple[float, bool]:
    """Return the reward, and whether the episode has terminated."""
    if task == CART_POLE:
        return _cart_pole(state, action, option)
    if task == PENDULUM:
        return _pendulum(state, action, option)
    if task == ACROBOT:
        return _acrobot(state, action)
    if task == MOUNTAIN_CAR:
        return -1.0, _drive(state, (action - 1) * 0.001, 0.5, option)
    arrived = _drive(state, clamp(action, -1.0, 1.0) * 0.0015, 0.45, option)
    state[0], state[1] = f32(state[0]), f32(state[1])
    return 100.0 * arrived - action * action * 0.1, arrived


@inlined
def _restart(task: int, state: np.ndarray, generator: np.ndarray) -> None:
    for i in range(len(state)):
        state[i] = 0
    if task == CART_POLE:
        for i in range(4):
            state[i] = _uniform(generator, -0.05, 0.05)
    elif task == ACROBOT:
        for i in range(4):
            state[i] = f32(_uniform(generator, -0.1, 0.1))
    elif task == PENDULUM:
        state[0] = _uniform(generator, -_PI, _PI)
        state[1] = _uniform(generator, -1.0, 1.0)
    else:
        state[0] = _uniform(generator, -0.6, -0.4)


@inlined
def _observe(task: int, observation: np.ndarray, state: np.ndarray) -> None:
    """Angles are shown as a cosine and a sine, and everything with float32's precision."""
    angles = 1 if task == PENDULUM else 2 if task == ACROBOT else 0
    for i in range(angles):
        sine, cosine = _sin_cos(state[i])
        observation[2 * i], observation[2 * i + 1] = f32(cosine), f32(sine)
    for i in range(2 * angles, len(observation)):
        observation[i] = f32(state[i - angles])


@kernel
def reset_envs(observations: Observations, states: States, generators: Generators, task: int) -> None:
    for env in range(len(states)):
        _restart(task, states[env], generators[env])
        _observe(task, observations[env], states[env])


@kernel
def step_envs(
    observations: Observations,
    rewards: Annotated[Vector64, "envs"],
    ends: Annotated[Matrix64, "envs _"],
    states: States,
    generators: Generators,
    actions: Annotated[Vector, "envs"],
    task: int,
    option: float,
    time_limit: int,
) -> None:
    """A step of a VecEnv: an env whose episode ends is reset at once."""
    for env in range(len(states)):
        state, end = states[env], ends[env]
        reward, terminated = _advance(task, state, np.float64(actions[env]), option)
        rewards[env] = f32(reward)
        state[LENGTH] += 1
        state[RETURN] += reward
        end[ENDING] = TERMINATED if terminated else TRUNCATED if state[LENGTH] >= time_limit else RUNNING
        if end[ENDING] != RUNNING:
            end[FINAL_LENGTH], end[FINAL_RETURN] = state[LENGTH], state[RETURN]
            _observe(task, end[FINAL_OBSERVATION:], state)
            _restart(task, state, generators[env])
        _observe(task, observations[env], state)
