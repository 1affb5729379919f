dim: 768
layers: 12
heads: 12
kv_heads: 4
hidden: 2048
context: 1024
dropout: 0.0
rope_base: 10000.0
