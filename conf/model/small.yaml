# 10.9M parameters.
layers: 6
heads: 6
width: 384
context: 512
