# 0.44M parameters. Triton's interpreter pays for every head of every layer, so there are few.
layers: 2
heads: 2
width: 128
context: 128
