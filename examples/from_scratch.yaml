# A tiny GPT from random weights. GPT-2 lends only its architecture and its tokenizer.
# The data is data/tinyshakespeare/input.txt of github.com/karpathy/char-rnn (public domain).
#
#   tuneline run examples/from_scratch.yaml data.train=input.txt
#   tuneline generate examples/from_scratch.yaml --prompt 'ROMEO:' --temperature 0.8
model:
  base: openai-community/gpt2
  init: random
  overrides: {n_layer: 2, n_head: 4, n_embd: 64, n_positions: 64}
data:
  train: downloads/input.txt
  validation: 0.01
train:
  steps: 400
  batch_size: 8
  learning_rate: 2e-3
  validate_every: 100
