# DistilGPT2 (82 million parameters) with LoRA: small enough to try on a CPU.
defaults:
  - solver: sft

datasource:
  # train: data.jsonl # Your records: JSONL, JSON, CSV or Parquet.
  # valid: valid.jsonl # Without it, a share of the training records is held out.

model:
  name: distilbert/distilgpt2 # A name on the Hugging Face hub, or a folder.
  lora:
    use: true
    rank: 8
    alpha: 16

solver:
  max_length: 256 # Tokens in a record.

dataset:
  batch_size: 8 # Records in one update, over all ranks.

optim:
  epochs: 3
  lr: 1e-3
