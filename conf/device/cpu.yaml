# @package _global_
# Small enough for attention=triton to end within two minutes in Triton's interpreter.
defaults:
  - override /model: tiny

device: cpu
train:
  steps: 100
  batch_size: 2
  log_every: 1
  eval_every: 20
  eval_windows: 8
optimizer:
  warmup_steps: 10
sample:
  tokens: 80
