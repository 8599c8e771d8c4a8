# The choices that every command shares. Later entries win.
defaults:
  - attention: auto
  - model: tiny
  - data: stdlib
  - optimizer: adamw
  - device: cpu # the command line picks cuda where there is a GPU
  - experiment: null
