# Llama's form at the size of `small`.
layers: 6
heads: 6
kv_heads: 2
width: 384
context: 512
positions: rope
norm: rms
activation: swiglu
