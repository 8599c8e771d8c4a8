# @package _global_
# Chosen by init_from, unless another experiment is: the rates that suit new weights would wreck trained ones.
optimizer:
  lr: 5.0e-5
