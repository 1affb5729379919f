name: HuggingFaceTB/SmolLM2-135M-Instruct # A causal model on the Hugging Face hub, or a folder.
revision: null # A branch, tag or commit.
trust_remote_code: false
dtype: auto # Of the weights. auto is float32, but what LoRA freezes follows a bfloat16 `dtype`.
activation_checkpointing: false
lora:
  use: true # false trains all weights.
  rank: 16
  alpha: 32
  dropout: 0.0
  targets: all-linear # Or a list of module names, such as [q_proj, v_proj].
