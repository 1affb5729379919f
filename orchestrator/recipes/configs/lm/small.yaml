# 4.5 million parameters, for a few megabytes of text and one GPU.
defaults:
  - solver: lm
  - model: small

datasource:
  # train: texts # A file, a folder or a glob. Without one, Python's language reference.

dataset:
  batch_size: 32 # Windows of text in one update, over all ranks.

optim:
  epochs: 10
  updates_per_epoch: 500 # null: one pass over the text.
  lr: 0.001
  ema:
    decay: 0.99

schedule:
  warmup: 100
