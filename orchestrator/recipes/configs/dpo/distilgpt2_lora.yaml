# DistilGPT2 (82 million parameters) with LoRA: small enough to try on a CPU.
defaults:
  - solver: dpo

datasource:
  # train: data.jsonl # Prompts with a chosen and a rejected answer: JSONL, JSON, CSV or Parquet.
  # valid: valid.jsonl # Without it, a share of the training records is held out.

model:
  name: distilbert/distilgpt2 # A name on the Hugging Face hub, or a folder.
  lora:
    use: true
    rank: 8
    alpha: 16

solver:
  max_length: 256 # Tokens in a record.
  beta: 0.1 # The higher, the closer the model stays to the reference.

dataset:
  batch_size: 8 # Records in one update, over all ranks.

optim:
  epochs: 3
  lr: 2e-4
