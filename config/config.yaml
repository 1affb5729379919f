# The defaults of every XP. An XP's signature is the hash of how it differs from them.
defaults:
  - _self_
  - model: tiny
  - solver: lm

seed: 0
label: null # Any text. It gives otherwise equal settings an XP of their own.

device: auto
dtype: auto # Or float32, bfloat16, float16.
num_threads: null # null: this rank's share of the job's cores.
mp_start_method: null # Or fork, forkserver, spawn.
efficient_attention_backend: auto # Or math, flash, memory_efficient, cudnn, xformers.
compile: false
plugins: [] # Names or classes, such as activation_checkpointing or mypkg.MyPlugin.

show: false # Print the model, and train nothing.
execute_only: null # Run one stage, on the weights that continue_from or execute_inplace gives.
execute_inplace: false
continue_from: null # A signature or a path. Start from its best weights.
resume_from: null # A signature or a path. Start from its whole state, to train longer.

datasource: # Paths are relative to the project.
  train: null
  valid: null
  evaluate: null

dataset:
  batch_size: 16 # Samples in one update, over all ranks and all steps of accumulation.
  num_workers: 0
  num_samples: null # Use only this many.
  shuffle: true
  train: { batch_size: null, num_samples: null }
  valid: { batch_size: null, num_samples: null }
  evaluate: { batch_size: null, num_samples: null }
  generate: { batch_size: null, num_samples: null }

optim:
  epochs: 4
  updates_per_epoch: 40 # null: one pass over the data.
  optimizer: adamw
  lr: 0.005
  betas: [0.9, 0.95]
  momentum: 0.9
  weight_decay: 0.01
  max_norm: 1.0
  grad_accumulation: 1
  ema:
    use: true # Validation runs on the average.
    decay: 0.9
    updates: 1 # Every so many steps.
    device: auto # Or cpu, to save GPU memory.

schedule:
  name: cosine # Or constant, linear, inverse_sqrt.
  warmup: 10
  min_ratio: 0.1

# A stage runs every so many epochs, and after the last. null: after the last only. 0: never.
valid: { every: 1 }
evaluate: { every: null }
generate: { every: null }

best:
  metric: loss # Of validation.
  mode: min

fsdp:
  use: false
  stage: 3 # What is sharded: 1, the optimizer's state; 2, the gradients too; 3, the weights too.

parallel: # Data parallelism takes the ranks that tp x pp x cp leave. `orch plan` helps to choose.
  tp: 1 # Tensor parallelism
  pp: 1 # Pipeline parallelism
  cp: 1 # Context parallelism
  ep: 1 # Expert parallelism, among the data-parallel ranks
  interleave: 1 # Stages on each rank of a pipeline. 1 is the 1F1B schedule.
  micro_batch: null # Samples in one forward pass. It sets the steps of accumulation.
  recompute: none # Or selective, full.

checkpoint: # Besides these, one is taken after each epoch and when the job is stopped.
  use: true # false saves none, so a stopped XP starts again.
  every_steps: null
  every_minutes: 30
  keep_last: 2
  save_every: null # Keep the checkpoint of every so many epochs for good.
  remote: null # An fsspec URL to mirror to, such as s3://bucket/xps.

watchdog:
  hang_minutes: 30
  non_finite_steps: 20

profiler:
  enabled: false
  skip_steps: 2
  steps: 3

logging:
  level: INFO
  log_updates: 5 # Progress lines in an epoch.
  trackers: [] # Any of tensorboard, wandb and mlflow, to send the XP to as it trains.

slurm: # Every back end reads these. Give any other as slurm.KEY=VALUE.
  gpus: 1 # In total. 0 for a CPU job.
  nodes: null
  tasks_per_node: null
  cpus_per_gpu: null
  cpus_per_task: null
  mem_per_gpu: null # GB
  time: null # Minutes
  partition: null
  account: null
  qos: null
  constraint: null
  comment: null
  exclude: null
  max_num_timeout: 100 # Requeues
  xps_per_job: null # Small XPs to run in one job
  xps_at_once: 1
  share_gpus: false
  container: null # An image for Apptainer or Pyxis
  setup: []
  srun_args: []

dora:
  dir: outputs
  exclude: # Keys that leave the signature alone, besides slurm.* and dora.*
    - device
    - num_threads
    - mp_start_method
    - efficient_attention_backend
    - show
    - execute_only
    - execute_inplace
    - dataset.num_workers
    - optim.ema.device
    - checkpoint.*
    - watchdog.*
    - profiler.*
    - logging.*
