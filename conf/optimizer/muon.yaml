# Muon for the matrices in the blocks, and AdamW for the embeddings, norms and biases.
defaults:
  - adamw

lr: 3.0e-3
muon_lr: 0.02
