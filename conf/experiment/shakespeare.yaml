# @package _global_
# nanoGPT's recipe for tiny Shakespeare (config/train_shakespeare_char.py there). It is best near step 2,000.
defaults:
  - override /data: shakespeare
  - override /model: small

data:
  tokenizer: characters
  document_mask: false
model:
  context: 256
  activation: gelu
  dropout: 0.2
  attention_dropout: 0.2
optimizer:
  lr: 1.0e-3
  warmup_steps: 100
  beta2: 0.99
train:
  steps: 5000
  batch_size: 64
  log_every: 50
  eval_every: 250
  checkpoint_every: 250
  eval_windows: 512 # all of the held-out text
