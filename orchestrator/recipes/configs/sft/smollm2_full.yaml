# SmolLM2 135M Instruct, training all weights.
defaults:
  - solver: sft

datasource:
  # train: data.jsonl # Your records: JSONL, JSON, CSV or Parquet.
  # valid: valid.jsonl # Without it, a share of the training records is held out.

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # A name on the Hugging Face hub, or a folder.
  lora:
    use: false

solver:
  max_length: 1024 # Tokens in a record.

dataset:
  batch_size: 8 # Records in one update, over all ranks.

optim:
  epochs: 3
  lr: 2e-5
