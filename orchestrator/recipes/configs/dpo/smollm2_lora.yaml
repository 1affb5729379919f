# SmolLM2 135M Instruct with LoRA. It has a chat template.
defaults:
  - solver: dpo

datasource:
  # train: data.jsonl # Prompts with a chosen and a rejected answer: JSONL, JSON, CSV or Parquet.
  # valid: valid.jsonl # Without it, a share of the training records is held out.

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # A name on the Hugging Face hub, or a folder.
  lora:
    use: true
    rank: 16
    alpha: 32

solver:
  max_length: 1024 # Tokens in a record.
  beta: 0.1 # The higher, the closer the model stays to the reference.

dataset:
  batch_size: 8 # Records in one update, over all ranks.

optim:
  epochs: 1
  lr: 2e-5
