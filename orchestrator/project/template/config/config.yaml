# The defaults of every XP. An XP's signature is the hash of how it differs from them.
defaults:
  - orch_defaults # All of orch's settings, in orch_defaults.yaml. What this file says wins over them.
  - _self_
  - model: tiny
  - solver: my_solver

seed: 0

datasource:
  train: null # The path of your data, relative to the project.

dataset:
  batch_size: 16 # Samples in one update, over all ranks.

optim: # An epoch is one pass over the data.
  epochs: 4
  optimizer: adamw
  lr: 0.005
  weight_decay: 0.01

best:
  metric: loss # Of validation.
  mode: null # min or max. Any metric but the loss needs it.

slurm: # Every back end reads these.
  gpus: 1 # In total. 0 for a CPU job.
  time: null # Minutes
  partition: null

dora:
  dir: outputs
  # Keys that leave the signature alone, besides slurm.* and dora.*. Add your own.
  exclude: [device, num_threads, mp_start_method, efficient_attention_backend, show, execute_only, execute_inplace,
            dataset.num_workers, optim.ema.device, checkpoint.*, watchdog.*, profiler.*, logging.*]
