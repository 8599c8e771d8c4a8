# The choices that `train` and `compare` share. Later entries win.
defaults:
  - attention: auto
  - data: stdlib
  - model: tiny
  - optimizer: adamw
  - device: cpu # the command line picks cuda where there is a GPU
  - experiment: null
