# Qwen2.5 7B Instruct, with all weights sharded over 8 GPUs. A starting point, not tuned or run.
defaults:
  - solver: sft

datasource:
  # train: data.jsonl # Your records: JSONL, JSON, CSV or Parquet.
  # valid: valid.jsonl # Without it, a share of the training records is held out.

model:
  name: Qwen/Qwen2.5-7B-Instruct # A name on the Hugging Face hub, or a folder.
  activation_checkpointing: true # Less memory, for a second forward pass.
  lora:
    use: false

solver:
  max_length: 2048 # Tokens in a record.

dataset:
  batch_size: 64 # Records in one update, over all ranks.

optim:
  epochs: 2
  lr: 1e-5
  grad_accumulation: 4 # So a GPU takes 2 records at a time.

schedule:
  warmup: 20

fsdp:
  use: true

slurm:
  gpus: 8
