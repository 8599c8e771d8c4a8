# @package _global_
compare:
  contexts: [256, 512, 1024, 2048, 4096]
