# @package _global_
# GPT-2 124M, with its tokenizer.
model:
  layers: 12
  heads: 12
  width: 768
  context: 1024
  bias: true
data:
  tokenizer: openai-community/gpt2
