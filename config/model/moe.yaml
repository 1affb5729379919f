dim: 64
layers: 4
heads: 4
kv_heads: 2
hidden: 88 # Of each expert.
context: 64
dropout: 0.0
rope_base: 10000.0
vocab: 256 # Text uses the first 256.
experts: 4 # 0 is a dense model.
active_experts: 2 # For each token.
