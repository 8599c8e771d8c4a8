# @package _global_
defaults:
  - override /model: small

device: cuda
train:
  steps: 1000
  batch_size: 32
  log_every: 20
  eval_every: 100
  eval_windows: 256
  checkpoint_every: 500
sample:
  tokens: 400
