# @package _global_
# For a GPU: the small model at a context where attention is most of the step.
defaults:
  - override /model: small

model:
  context: 8192
train:
  batch_size: 2
