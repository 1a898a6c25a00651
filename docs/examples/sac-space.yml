# zoo tune --algo sac --env Pendulum --space docs/examples/sac-space.yml
learning_rate:
  low: 1e-4
  high: 3e-3
  log: true
  schedule: linear
tau:
  low: 0.002
  high: 0.05
  log: true
gamma:
  choices: [0.95, 0.98, 0.99]
batch_size:
  low: 64
  high: 512
  step: 64
