# @package _global_
# GPT-2 350M, with its tokenizer.
model:
  layers: 24
  heads: 16
  width: 1024
  context: 1024
  bias: true
data:
  tokenizer: openai-community/gpt2
