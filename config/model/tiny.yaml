dim: 64
layers: 2
heads: 4
kv_heads: 2
hidden: 176
context: 64
dropout: 0.0
rope_base: 10000.0
