# 125 thousand parameters: a trial of seconds on a CPU.
defaults:
  - solver: lm
  - model: tiny

datasource:
  # train: texts # A file, a folder or a glob. Without one, Python's language reference.

dataset:
  batch_size: 16 # Windows of text in one update, over all ranks.

optim:
  epochs: 4
  updates_per_epoch: 40 # null: one pass over the text.
  lr: 0.005

schedule:
  warmup: 10
