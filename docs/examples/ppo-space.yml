# zoo tune --algo ppo --env CartPole --space docs/examples/ppo-space.yml
learning_rate: {low: 1e-5, high: 1e-2, log: true}
ent_coef: {low: 1e-8, high: 0.1, log: true}
gae_lambda: {low: 0.8, high: 1}
n_epochs: {low: 2, high: 20}
gamma: [0.95, 0.98, 0.99, 0.995]
n_steps: [32, 128, 512]
policy_kwargs:
  net_arch: [[64, 64], [128, 128]]
  activation_fn: [nn.Tanh, nn.ReLU]
