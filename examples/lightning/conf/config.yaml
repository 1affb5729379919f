seed: 0
lr: 0.01

model:
  width: 64
  dropout: 0.1

data:
  samples: 512
  batch_size: 32
  workers: 0

trainer:
  max_epochs: 5
  log_every_n_steps: 4
  enable_progress_bar: false
