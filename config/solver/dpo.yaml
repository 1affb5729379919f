# @package _global_
defaults:
  - override /model: hf

solver:
  _target_: orchestrator.recipes.dpo.DPOSolver
  format: auto # Or completion, instruction, chat: the layout of a plain prompt and answer.
  beta: 0.1 # The higher, the closer the model stays to the reference.
  label_smoothing: 0.0 # The share of the pairs that are thought to be the wrong way round.
  fields: # Where a file's names differ, as in `prompt: question`.
    { prompt: null, instruction: null, input: null, chosen: null, rejected: null }
  max_length: 1024 # Tokens in a record.
  too_long: truncate # Or drop, error.
  chat_template: null # Jinja text, in place of the model's own.
  held_out: 0.05 # Without datasource.valid, this share of the records validates.
  max_new_tokens: 64 # For `orch predict`.
  temperature: 0.0

dataset:
  batch_size: 8

optim:
  epochs: 1
  updates_per_epoch: null
  lr: 0.00002 # For LoRA. All weights want about a tenth of it.
  betas: [0.9, 0.999]
  weight_decay: 0.0
  ema:
    use: false

schedule:
  warmup: 5
