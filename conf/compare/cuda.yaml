# @package _global_
train:
  steps: 200 # there are six runs to wait for
compare:
  contexts: [512, 1024, 2048, 4096, 8192, 16384, 32768]
