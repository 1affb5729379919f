# 76 million parameters, for a gigabyte of text or more.
defaults:
  - solver: lm
  - model: base

datasource:
  # train: texts # A file, a folder or a glob. The built-in text is too small for this model.

dataset:
  batch_size: 64 # Windows of text in one update, over all ranks.

optim:
  epochs: 20
  updates_per_epoch: 1000 # null: one pass over the text.
  lr: 0.0006
  grad_accumulation: 4 # The batch is taken in this many parts, to save memory.
  weight_decay: 0.1
  ema:
    decay: 0.999

schedule:
  warmup: 500
