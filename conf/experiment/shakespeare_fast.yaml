# @package _global_
# The model and the text of `shakespeare`, with Muon, rotary positions and less dropout: a lower loss in 600 steps.
defaults:
  - shakespeare
  - _self_

model:
  positions: rope
  dropout: 0.1
  attention_dropout: 0.1
optimizer:
  lr: 3.0e-3
  muon_lr: 0.04
  warmup_steps: 20
  final_lr_ratio: 0.02
train:
  steps: 600
  eval_every: 25
  checkpoint_every: 300
