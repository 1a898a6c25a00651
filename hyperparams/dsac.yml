# Recipes by env, without its version. docs/algorithms.md has their scores; docs/training.md explains the keys.

Pendulum:
  n_timesteps: 20_000
  learning_rate: 0.001
  batch_size: 128
  gamma: 0.98
  tau: 0.01
  policy_kwargs: dict(net_arch=[64, 64])
