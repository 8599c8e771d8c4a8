# Llama's form at the size of `tiny`.
layers: 2
heads: 2
kv_heads: 1
width: 128
context: 128
positions: rope
norm: rms
activation: swiglu
