dim: 256
layers: 6
heads: 8
kv_heads: 4
hidden: 688
context: 256
dropout: 0.0
rope_base: 10000.0
